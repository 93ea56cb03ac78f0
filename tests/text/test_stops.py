import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.core.errors import InvalidRequestError
from headrace.core.sampling import StopMatch, StopRule
from headrace.text.detokenizer import Detokenizer
from headrace.text.stops import MAX_REGEX_MATCH, TextStopMatcher, check_stop_regexes, partial_stop_length


def split(tokenizer, output):
    prompt = tokenizer.encode("\n")
    return prompt, tokenizer.encode("\n" + output)[len(prompt) :]


def matches(tokenizer, output, **rule):
    prompt, tokens = split(tokenizer, output)
    matcher = TextStopMatcher(tokenizer, prompt, StopRule(max_new_tokens=len(tokens), **rule))
    return [match for token in tokens if (match := matcher.feed(token))]


def test_a_stop_string_may_span_tokens(tokenizer):
    assert matches(tokenizer, "red green blue", strings=("een blu",)) == [StopMatch("een blu", 6, 13)]
    assert matches(tokenizer, "red green blue", strings=("blue sky", "")) == []


def test_the_earliest_match_wins(tokenizer):
    assert matches(tokenizer, "red green", strings=("ee", "d green"))[0] == StopMatch("d green", 2, 9)
    assert matches(tokenizer, "red green", strings=("ee",), regexes=("g.",))[0] == StopMatch("g.", 4, 6)


@pytest.mark.parametrize("kind", ["strings", "regexes"])
def test_each_match_is_reported_once_in_characters(tokenizer, kind):
    found = matches(tokenizer, "🦩 red é green red blue", **{kind: ("red",)})
    assert [(match.start, match.end) for match in found] == [(2, 5), (14, 17)]


@pytest.mark.parametrize("kind", ["strings", "regexes"])
def test_the_prompt_is_not_searched(tokenizer, kind):
    assert matches(tokenizer, "red", **{kind: ("\nred",)}) == []


def test_special_tokens_match_only_when_they_are_decoded(tokenizer):
    eos = tokenizer.token_text(tokenizer.eos_token_id)
    assert matches(tokenizer, f"a{eos}", strings=(eos,)) == []
    assert matches(tokenizer, f"a{eos}", strings=(eos,), skip_special_tokens=False) == [StopMatch(eos, 1, 1 + len(eos))]


def test_regex_offsets_and_anchors_hold_in_a_long_text(tokenizer):
    found = matches(tokenizer, "x" + " red" * MAX_REGEX_MATCH + " blue 42", regexes=(r"^[ r]", r"blue \d\d"))
    assert found == [StopMatch(r"blue \d\d", 4 * MAX_REGEX_MATCH + 2, 4 * MAX_REGEX_MATCH + 9)]


def test_a_pattern_that_backtracking_engines_choke_on_finishes(tokenizer):
    check_stop_regexes(["(a+)+b"])
    assert matches(tokenizer, "a" * 300, regexes=("(a+)+b",)) == []


@given(output=st.text("ab é", max_size=20), stops=st.lists(st.text("ab é", min_size=1, max_size=4), max_size=3))
def test_the_first_match_is_that_of_a_whole_text_search(tokenizer, output, stops):
    prompt, tokens = split(tokenizer, output)
    detokenizer, text, spans = Detokenizer(tokenizer, prompt, True), "", []
    while tokens and not spans:
        text += detokenizer.push([tokens.pop(0)])
        spans = sorted((text.index(stop), text.index(stop) + len(stop)) for stop in stops if stop in text)
    for kind in ("strings", "regexes"):
        found = matches(tokenizer, output, **{kind: tuple(stops)})
        assert [(match.start, match.end) for match in found[:1]] == spans[:1]


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        (["ok", "("], "missing \\)"),
        (["a(?=b)"], "lookaround"),
        ([r"(a)\1"], "backreferences"),
        (["a*"], "empty text"),
        (["\ud800"], "surrogate"),
        (["a" * 100_000], "longer than"),
        ([f"{index}[ab]{{200}}" for index in range(32)], "too complex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_regexes_are_refused_by_name(patterns, cause, capfd):
    with pytest.raises(InvalidRequestError, match=f"^stop_regex .*{cause}") as raised:
        check_stop_regexes(patterns)
    assert raised.value.field == "stop_regex"
    assert capfd.readouterr().err == ""


@given(text=st.text("ab", max_size=8), stops=st.lists(st.text("ab", max_size=5), max_size=3))
def test_a_partial_stop_is_the_longest_tail_that_begins_a_stop(text, stops):
    sizes = [size for stop in stops for size in range(len(stop)) if text.endswith(stop[:size])]
    assert partial_stop_length(text, tuple(stops)) == max(sizes, default=0)
