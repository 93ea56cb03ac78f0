"""The fill-in-the-middle tokens that a GGUF file's metadata names."""

import pytest

from headrace.text.fim import find_fim_tokens
from headrace.text.tokenizer import load_tokenizer


def found(edited, tokens, **ids):
    fields = {"tokens": ["▁", "<s>", "</s>", *tokens], "token_type": [1] + [3] * (2 + len(tokens)), "scores": None}
    fields |= {f"{key}_token_id": value for key, value in ids.items()}
    path = edited({f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    return find_fim_tokens(load_tokenizer(str(path)), path)


@pytest.mark.parametrize("keys", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")])
def test_tokens_with_unknown_texts_are_found_by_their_ids(edited, keys):
    tokens = found(edited, ["<a>", "<b>", "<c>", "<d>"], **dict(zip(keys, (5, 3, 4), strict=True)), fim_sep=6)
    assert (tokens.prefix, tokens.suffix, tokens.middle, tokens.file_separator) == (5, 3, 4, 6)
    assert tokens.stops == {3, 4, 5, 6} and not tokens.suffix_first


def test_known_texts_decide_the_order_and_an_id_outside_the_vocabulary_is_no_token(edited):
    assert found(edited, ["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], fim_pre=3, fim_suf=4, fim_mid=5).suffix_first
    assert found(edited, ["<a>", "<b>"], fim_pre=3, fim_suf=4, fim_mid=2**31 - 1) is None
