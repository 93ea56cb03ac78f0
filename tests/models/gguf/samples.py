"""Tiny random models as llama.cpp's own tools wrote them, with llama-server's output for each.

`python -m tests.models.gguf.samples` writes them again. It builds llama.cpp, and needs `pip install sentencepiece`.
Each model goes through convert_hf_to_gguf.py and llama-quantize, and the first through llama-gguf-split.
The answers come from a copy that llama-quantize turned back into F32, so that no activation was rounded.
"""

import json
import tempfile
from pathlib import Path
from unittest import mock

from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint

FOLDER = Path(__file__).parent / "written"
PROMPT = "the red mill and the green river, the blue wheel and the red sluice, the green race and the"
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"

_SMALL = TINY_LLAMA | {
    "vocab_size": 48,
    "num_hidden_layers": 1,
    "intermediate_size": 32,
    "max_position_embeddings": 256,
}
# The K types need rows of 256. Narrower ones fall back to Q5_0, Q5_1 and Q8_0.
_WIDE = _SMALL | {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
_ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _ORIGINAL}
_QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
_QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}

# The type that llama-quantize is given, and the config. Each vocabulary is padded.
MODELS = {
    "biased-llama": ("Q4_0", _SMALL | {"vocab_size": 320, "attention_bias": True, "mlp_bias": True} | _LLAMA3),
    "wide-llama": ("Q5_K_M", _WIDE | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "qwen2": ("Q4_1", _SMALL | _QWEN2 | {"head_dim": 8, "rope_scaling": {"rope_type": "yarn"} | _ORIGINAL}),
    "qwen3": ("Q4_K_M", _WIDE | _QWEN3 | {"tie_word_embeddings": True}),
}


def sample(name) -> Path:
    return min(FOLDER.glob(f"{name}*.gguf"))


def answers(name):
    """The prompt's ids, and the ids and logprobs of the greedy tokens after it."""
    return json.loads((FOLDER / "answers.json").read_text())[name]


def _write_original(folder, name, config):
    import sentencepiece

    write_checkpoint(folder, config, random_weights(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.7, "top_k": 20}))
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"vocab_size": config["vocab_size"] - 4, "byte_fallback": name == "biased-llama", "minloglevel": 2}
        train = sentencepiece.SentencePieceTrainer.train
        train(sentence_iterator=iter([PROMPT]), model_writer=file, model_type="bpe", **options)


def _ask_llama_server(gguf):
    from benchmarks import peer, server
    from headrace.clients.bench.client import Client

    command = [str(peer.built("llama-server")), "-m", str(gguf), "-fa", "off", "-t", "1"]
    small_ids = mock.patch.object(server, "random_tokens", lambda count: [5] * count)  # for the launch's probe
    with small_ids, server.launch("llama-server", command) as running:
        call = Client(running.url).endpoint.call
        prompt = call("/tokenize", {"content": PROMPT, "add_special": True})["tokens"]
        options = {"n_predict": 8, "temperature": 0, "n_probs": 1, "ignore_eos": True}
        sampled = call("/completion", {"prompt": prompt} | options)["completion_probabilities"]
    return {
        "prompt": prompt,
        "tokens": [t["id"] for t in sampled],
        "logprobs": [round(t["logprob"], 4) for t in sampled],
    }


def _write_all(scratch):
    from benchmarks import peer

    recorded = {}
    for name, (kind, config) in MODELS.items():
        _write_original(scratch / name, name, config)
        gguf, widened = peer.converted_model(scratch / name, kind), scratch / f"{name}.gguf"
        peer.run(peer.built("llama-quantize"), "--allow-requantize", gguf, widened, "F32")
        recorded[name] = _ask_llama_server(widened)
        if name == "biased-llama":
            peer.run(peer.built("llama-gguf-split"), "--split-max-tensors", 12, gguf, FOLDER / name)
        else:
            (FOLDER / f"{name}.gguf").write_bytes(gguf.read_bytes())
        for converted in (gguf, peer.converted_model(scratch / name)):
            converted.unlink()
    (FOLDER / "answers.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _write_all(Path(folder))
