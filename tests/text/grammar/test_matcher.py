import pytest

from headrace.core.constraint import Grammar
from headrace.core.errors import InvalidRequestError
from headrace.text.grammar.compiler import GrammarCompiler
from headrace.text.tokenizer import load_tokenizer

TAG = {"structures": [{"begin": "<|im_start|>", "schema": {}, "end": "<|endoftext|>"}], "triggers": ["<|im_start|>"]}


@pytest.mark.parametrize(
    ("kind", "source", "text"),
    [
        ("json_schema", {"type": "object"}, '{"a": [1, "é😀"]}'),
        ("regex", "[a-z ]+", "may end anywhere"),
        ("ebnf", 'root ::= "(" root ")" | "x"', "((x))"),
        ("structural_tag", TAG, "So <|im_start|>[1]<|endoftext|> done"),
    ],
)
def test_rolling_back_restores_each_mask(grammars, kind, source, text):
    tokens = [*grammars.tokenizer.encode(text), grammars.eos]
    constraint, masks = grammars.start(kind, source), []
    for token in tokens:
        masks.append(constraint.mask())
        constraint.advance(token)
    for count in range(1, len(tokens) + 1):
        constraint.roll_back(count)
        for token, mask in zip(tokens[-count:], masks[-count:], strict=True):
            assert constraint.mask() == mask
            assert constraint.advance(token) == (token == grammars.eos)


def test_rolling_back_leaves_a_dead_end(grammars):
    constraint = grammars.start("regex", "0(1\x04|23)")  # SmolLM2 has no token for this byte
    zero, one, two, three = grammars.tokenizer.encode("0123")
    constraint.advance(zero)
    constraint.advance(one)
    with pytest.raises(InvalidRequestError, match="no token"):
        constraint.mask()
    constraint.roll_back(1)
    constraint.advance(two)
    assert list(grammars.allowed(constraint)) == [three]


def test_requests_do_not_share_matcher_state(grammars):
    first, second = grammars.start("regex", "12"), grammars.start("regex", "12")
    one, two = grammars.tokenizer.encode("12")
    first.advance(one)
    assert (list(grammars.allowed(first)), list(grammars.allowed(second))) == ([two], [one])


def test_a_forbidden_token_is_an_error(grammars):
    with pytest.raises(InvalidRequestError, match="does not allow"):
        grammars.start("regex", "12").advance(grammars.eos)


def test_a_dead_end_is_an_error_and_not_a_finish(grammars):
    with pytest.raises(InvalidRequestError, match="no token"):  # SmolLM2 has no token for this byte
        grammars.accepts("regex", "1\x04", "1")


@pytest.mark.parametrize("size", [300, 1001])
def test_the_models_vocabulary_and_its_several_eos_ids(grammars, sentencepiece, size):
    tokenizer = load_tokenizer(sentencepiece())
    assert 300 < tokenizer.vocab_size < 1001
    compiler = GrammarCompiler(tokenizer, size, [2, 1, 5000])
    anything = compiler.compile(Grammar("regex", "(?s).*")).result()
    assert len(anything.mask()) == (size + 7) // 8
    assert max(grammars.allowed(anything)) == min(size, tokenizer.vocab_size) - 1
    assert 3 + 0xFF not in grammars.allowed(anything)
    for eos in (1, 2):
        constraint = compiler.compile(Grammar("regex", " 日")).result()
        assert not any(constraint.advance(token) for token in tokenizer.encode("日", False))
        assert list(grammars.allowed(constraint)) == [1, 2]
        assert constraint.advance(eos)


def test_a_model_without_an_eos(sentencepiece):
    compiler = GrammarCompiler(load_tokenizer(sentencepiece()), 300, [])
    with pytest.raises(InvalidRequestError, match="no end-of-sequence token"):
        compiler.compile(Grammar("regex", "a")).result()
