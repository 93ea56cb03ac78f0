"""A Qwen3-Reranker as llama.cpp's converter writes it, tokenizer and template included, against llama-server."""

import sys

import pytest

from headrace import Engine
from tests.llama_cpp.programs import llama_server, run, source
from tests.support.checkpoints import write_tiny_llama

pytestmark = pytest.mark.llama_cpp

QUERY, DOCUMENTS = "Where is Paris?", ["In France.", "Cats purr all day."]


@pytest.mark.parametrize("tied", [True, False])
def test_scores_agree_with_llama_server(tmp_path, tied):
    config = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "tie_word_embeddings": tied, "head_dim": 16}
    # The converter recognizes a reranker by its folder's name.
    original, path = write_tiny_llama(tmp_path / "Qwen3-Reranker", **config), tmp_path / "reranker.gguf"
    run(sys.executable, source() / "convert_hf_to_gguf.py", original, "--outfile", path, "--outtype", "f32")
    with llama_server(path, "--rerank") as post:
        results = post("/rerank", {"query": QUERY, "documents": DOCUMENTS})["results"]
    expected = [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]
    with Engine(model_path=path, dtype="float16") as engine:
        found = [each["embedding"] for each in engine.rerank([[QUERY, document] for document in DOCUMENTS])]
    assert found == pytest.approx(expected, abs=0.002)
    assert found[0] != pytest.approx(found[1], abs=0.004)
