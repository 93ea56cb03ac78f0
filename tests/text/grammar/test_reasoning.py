import random

import pytest

from headrace.core.constraint import Grammar, Thinking
from headrace.text.chat.formats.description import ChatFormat
from headrace.text.chat.parsers.answer import create_parser
from headrace.text.chat.parsers.pieces import Text
from headrace.text.chat.parsers.reasoning_tracker import ReasoningTokenCounter
from headrace.text.detokenizer import Detokenizer


@pytest.fixture(params=["grammars", "marker_grammars"])
def rig(request):
    """The markers are several tokens, or one special token each."""
    return request.getfixturevalue(request.param)


def start(rig, begun, budget=None, regex="yes|<b>"):
    thinking = Thinking("<think>", "</think>", begun, budget)
    grammar = Grammar("regex", regex, thinking) if regex else Grammar("thinking_budget", "", thinking)
    return rig.compiler.compile(grammar).result()


def tokens(rig, *texts):
    return [token for text in texts for token in rig.tokenizer.encode(text, False)]


def allows(constraint, token):
    return (mask := constraint.mask()) is None or bool(mask[token // 8] >> token % 8 & 1)


def follow(constraint, ids):
    """Returns whether every token is allowed, and the last one ends the output."""
    for token in ids:
        if not allows(constraint, token):
            return False
        ended = constraint.advance(token)
    return ended


@pytest.mark.parametrize("marker", [["</think>"], ["<", "/", "th", "ink", ">"], ["</", "</", "think", ">"]])
def test_the_grammar_is_suspended_until_the_end_marker_however_it_is_tokenized(rig, marker):
    for begun, opening in ((True, []), (False, ["<think>"]), (False, ["<", "think", ">"])):
        reasoning = tokens(rig, *opening, "Any text", *marker)
        assert follow(start(rig, begun), [*reasoning, *tokens(rig, "yes"), rig.eos])
        assert not follow(start(rig, begun), [*reasoning, *tokens(rig, "no"), rig.eos])


def test_an_answer_that_does_not_reason_is_constrained_from_its_first_token(rig):
    for text, valid in (("yes", True), ("<b>", True), ("no", False), ("<th", False), ("<thyes", False)):
        assert follow(start(rig, begun=False), [*tokens(rig, text), rig.eos]) == valid


def test_reasoning_can_neither_end_the_answer_nor_run_past_the_marker(grammars):
    constraint = start(grammars, begun=True)
    (past,) = tokens(grammars, "><")
    assert allows(constraint, past) and not allows(constraint, grammars.eos)
    follow(constraint, tokens(grammars, "</think"))
    assert not allows(constraint, past) and allows(constraint, *tokens(grammars, ">"))


@pytest.mark.parametrize("regex", ["yes", ""])
@pytest.mark.parametrize(("reasoning", "forced"), [([], "</think>"), (["a", "b"], "</think>"), (["a", "</"], "think>")])
def test_a_spent_budget_forces_the_marker(rig, regex, reasoning, forced):
    constraint, written = start(rig, False, len(reasoning), regex), []
    follow(constraint, tokens(rig, "<think>", *reasoning))
    while rig.tokenizer.decode(written, skip_special_tokens=False) != forced:
        (token,) = rig.allowed(constraint).tolist()
        constraint.advance(token)
        written.append(token)
    assert allows(constraint, *tokens(rig, "no")) == (not regex)
    assert len(written) <= len(tokens(rig, forced))


@pytest.mark.parametrize("begun", [True, False])
def test_rolling_back_crosses_both_markers(rig, begun):
    rng = random.Random(0)
    pool = [*tokens(rig, "<", "think", ">", "<think>", "</", "</think>", "b", "yes"), rig.eos]
    constraint, masks = start(rig, begun, budget=3), []
    for _ in range(600):
        masks.append(constraint.mask())
        ended = constraint.advance(
            rng.choice([x for x in pool if allows(constraint, x)] or rig.allowed(constraint).tolist())
        )
        if ended or rng.random() < 0.1:
            kept = rng.randrange(len(masks))
            constraint.roll_back(len(masks) - kept)
            assert constraint.mask() == masks[kept]
            del masks[kept:]


@pytest.mark.parametrize("begun", [True, False])
def test_the_count_ends_where_the_parser_finds_the_answer(rig, begun):
    thinking, markers = Thinking("<think>", "</think>", begun), frozenset(tokens(rig, "<think>", "</think>"))
    for reasoning in (
        tokens(rig, "\n", "<think>", "a", "</", "<|im_start|>", "think>"),
        tokens(rig, "<think></think>"),
    ):
        ids, count = [*reasoning, *tokens(rig, "b </think>")], ReasoningTokenCounter(rig.tokenizer, thinking)
        count.add(ids)
        text = Detokenizer(rig.tokenizer, [], True, markers).push(ids)
        answer = [
            piece.text
            for piece in create_parser(ChatFormat(), thinking, {}).finish(text, False)
            if isinstance(piece, Text)
        ]
        assert (count.tokens, "".join(answer)) == (len(reasoning), "b </think>")


def test_an_answer_without_reasoning_has_no_reasoning_tokens(grammars):
    count = ReasoningTokenCounter(grammars.tokenizer, Thinking("<think>", "</think>", begun=False))
    count.add(tokens(grammars, "<", "thin", " ice </think>"))
    assert count.tokens == 0
