import pytest

from headrace import Engine
from tests.support.vision import noise, write_tiny_qwen, write_tiny_smolvlm

TEXT = "Look at <image> and tell me" + ", at some length," * 6 + " what it shows."


@pytest.mark.parametrize("write", [write_tiny_smolvlm, write_tiny_qwen])
def test_a_image_comes_back_and_another_does_not(tmp_path, write):
    flags = {"model_path": write(tmp_path / "model"), "max_total_tokens": 1024, "threads": 1}

    def ask(engine, seed):
        sampling = {"temperature": 0, "max_new_tokens": 4}
        meta = engine.generate(TEXT, sampling, image_data=[noise(70, 45, seed)], return_logprob=True)["meta_info"]
        return meta["output_token_logprobs"], meta["prompt_tokens"] - meta["cached_tokens"]

    with Engine(**flags, enable_hierarchical_cache=True, hicache_storage_dir=tmp_path / "kv") as engine:
        answer, length = ask(engine, 0)
    with Engine(**flags, enable_hierarchical_cache=True, hicache_storage_dir=tmp_path / "kv") as engine:
        assert ask(engine, 1)[1] > 16
        assert ask(engine, 0) == (answer, (length - 1) % 16 + 1)
