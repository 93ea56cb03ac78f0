import json

import pytest

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.features.speculative.launch import load_models
from tests.support.checkpoints import write_tiny_llama


def standalone(model, draft, **flags):
    return ModelArgs(
        model_path=str(model), speculative_algorithm="STANDALONE", speculative_draft_model_path=str(draft), **flags
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"speculative_algorithm": "STANDALONE"}, "need each other"),
        ({"speculative_algorithm": "NGRAM", "speculative_draft_model_path": "draft"}, "need each other"),
        ({"speculative_algorithm": "NGRAM", "is_embedding": True}, "generates no tokens"),
    ],
)
def test_flags_that_cannot_work_are_refused(tiny_model, flags, cause):
    with pytest.raises(LaunchError, match=cause):
        load_models(ModelArgs(model_path=tiny_model, **flags))


def test_a_draft_model_with_other_tokens_is_refused(tiny_model, tmp_path):
    file = write_tiny_llama(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {piece: token ^ 1 for piece, token in vocabulary.items() if token >= 1000}
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(LaunchError, match="does not have the vocabulary"):
        load_models(standalone(tiny_model, tmp_path))


def test_a_padded_draft_model_with_a_short_context_shares_the_memory(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.runner.load.available_memory", lambda: 64 << 20)
    draft = write_tiny_llama(tmp_path, vocab_size=49216, max_position_embeddings=512)
    (alone,) = load_models(ModelArgs(model_path=tiny_model))
    served, drafting = (model.info.limits for model in load_models(standalone(tiny_model, draft)))
    assert drafting.max_total_tokens == served.max_total_tokens < alone.info.limits.max_total_tokens / 2
    assert (served.context_length, drafting.context_length) == (4096, 512)
    with pytest.raises(LaunchError, match="does not have the vocabulary"):
        load_models(standalone(tiny_model, draft, skip_tokenizer_init=True))
