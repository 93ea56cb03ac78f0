import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.text.detokenizer import Detokenizer
from headrace.text.tokenizer import load_tokenizer

# In both vocabularies, the low ids are special tokens and single bytes, most of them no valid UTF-8.
TOKENS = st.lists(st.integers(0, 330), max_size=12)


def stream(tokenizer, prompt, groups, skip=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip)
    return [*map(detokenizer.push, groups), detokenizer.flush()]


@given(prompt=TOKENS, groups=st.lists(TOKENS, max_size=6), skip=st.booleans())
def test_text_does_not_depend_on_grouping(tokenizer, prompt, groups, skip):
    tokens = [token for group in groups for token in group]
    whole = "".join(stream(tokenizer, prompt, [tokens], skip))
    assert "".join(stream(tokenizer, prompt, groups, skip)) == whole
    assert "".join(stream(tokenizer, prompt, [[token] for token in tokens], skip)) == whole


@given(text=st.text() | st.text(" redgn<s>é😀"), cut=st.integers(0, 20), skip=st.booleans())
def test_output_continues_the_prompts_text(tokenizer, text, cut, skip):
    """The prompt may end anywhere, even inside a character."""
    ids = tokenizer.encode(text)
    before = Detokenizer(tokenizer, [], skip).push(ids[:cut])
    assert before + "".join(stream(tokenizer, ids[:cut], [ids[cut:]], skip)) == tokenizer.decode(ids, skip)


@given(tokens=TOKENS, skip=st.booleans())
def test_invalid_bytes_decode_as_the_library_does(smollm, tokens, skip):
    tokenizer = load_tokenizer(smollm)
    assert "".join(stream(tokenizer, [], [tokens], skip)) == tokenizer.decode(tokens, skip)


def test_the_first_word_keeps_its_space(tokenizer):
    *prompt, green = tokenizer.encode("red green")
    assert stream(tokenizer, prompt, [[green]]) == [" green", ""]
    assert stream(tokenizer, prompt + [tokenizer.eos_token_id] * 9, [[green]]) == [" green", ""]


def test_an_unfinished_character_is_held_back(tokenizer):
    ids = tokenizer.encode("a🦩")
    prompt, output = ids[: len(tokenizer.encode("a"))], [[token] for token in ids[len(tokenizer.encode("a")) :]]
    assert stream(tokenizer, prompt, output) == [""] * (len(output) - 1) + ["🦩", ""]
    assert stream(tokenizer, prompt, output[:-1]) == [""] * (len(output) - 1) + ["\ufffd"]


def test_an_unfinished_prompt_adds_nothing_to_an_empty_output(tokenizer):
    assert stream(tokenizer, tokenizer.encode("🦩")[:-1], [[tokenizer.eos_token_id]]) == ["", ""]


def test_a_run_of_invalid_bytes_is_not_held_back(tokenizer):
    stray = tokenizer.encode("🦩")[-1]
    assert stream(tokenizer, [], [[stray]] * 1000) == ["\ufffd"] * 1000 + [""]


@pytest.mark.parametrize("skip", [True, False])
def test_special_tokens_show_only_on_request(tokenizer, skip):
    eos = tokenizer.eos_token_id
    assert stream(tokenizer, [], [[eos]], skip)[0] == ("" if skip else tokenizer.token_text(eos))
