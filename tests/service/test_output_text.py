from hypothesis import given
from hypothesis import strategies as st

from headrace.core.messages import ReachedLength, Stopped
from headrace.core.sampling import StopRule
from headrace.service.outputs.output_text import OutputText
from headrace.text.stops import TextStopMatcher
from headrace.text.tokenizer import load_tokenizer

WORDS = st.sampled_from(["red", " green", " blue", "een", " b", "é", "🌍", "\n", "12", "<|im_end|>"])


@given(
    text=st.lists(WORDS, min_size=1, max_size=12).map("".join),
    strings=st.lists(st.sampled_from(["een blu", "blue sky", "redred", "🌍\n", "d", "é🌍é"]), max_size=2),
    regexes=st.lists(st.sampled_from([r"\d{3}", r"e+n b", r"red.*🌍"]), max_size=1),
    trim=st.booleans(),
    step=st.integers(1, 4),
)
def test_streamed_text_equals_whole_text_cut_at_the_stop(tiny_model, text, strings, regexes, trim, step):
    tokenizer = load_tokenizer(tiny_model)
    rule = StopRule(100, strings=tuple(strings), regexes=tuple(regexes))
    matcher = TextStopMatcher(tokenizer, [100], rule)
    tokens, reason, expected = [], ReachedLength(0), text.replace("<|im_end|>", "")
    for token in tokenizer.encode(text):
        tokens.append(token)
        if match := matcher.feed(token):
            reason, expected = Stopped(match), expected[: match.start if trim else match.end]
            break

    streamed = OutputText(tokenizer, [100], rule, trim)
    *early, last = (tokens[start : start + step] for start in range(0, len(tokens), step))
    assert "".join(map(streamed.advance, early)) + streamed.finish(last, reason) == expected
    assert OutputText(tokenizer, [100], rule, trim).finish(tokens, reason) == expected


def test_text_is_held_no_longer_than_it_must_be(tiny_model):
    tokenizer = load_tokenizer(tiny_model)
    text = OutputText(tokenizer, [100], StopRule(100, strings=("een sky",)), trim_stop=True)
    assert [text.advance([token]) for token in tokenizer.encode("red green hat")] == ["red", " gr", "een hat"]
