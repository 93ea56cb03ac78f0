import random
import struct

import gguf
import numpy as np
import pytest

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.formats.gguf.header import read_header
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.text.chat.template import load_chat_template
from headrace.text.tokenizer import load_tokenizer
from tests.models.gguf.samples import sample
from tests.support.plans import load

ABSURD = struct.pack("<Q", 2**62)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"general.architecture": "falcon"}, r"general.architecture 'falcon' is not supported \(supported: llama"),
        ({"general.architecture": "gptoss"}, "Ollama's own layout for gptoss"),
        ({"general.architecture": "gemma3", "gemma3.mm.tokens_per_image": 256}, "Ollama's own layout for gemma3"),
        ({"general.type": "adapter"}, "general.type 'adapter'"),
        ({"qwen3.expert_count": 8}, "qwen3.expert_count = 8 is not supported"),
        ({"qwen3.attention.sliding_window": 64}, "sliding_window = 64"),
        ({"qwen3.attention.causal": False}, "causal = False"),
        ({"qwen3.final_logit_softcapping": 30.0}, "final_logit_softcapping = 30.0"),
        ({"qwen3.rope.dimension_count": 8}, "dimension_count = 8"),
        ({"qwen3.attention.value_length": 8}, "value_length = 8"),
        ({"qwen3.pooling_type": 4}, "pooling_type = 4"),
        ({"qwen3.rope.scaling.type": "dynamic"}, "gguf: rope type 'dynamic'"),
        ({"qwen3.attention.head_count_kv": [1, 2]}, r"head_count_kv = \[1, 2\]"),
        ({"qwen3.attention.head_count": 0}, "head_count = 0"),
        ({"qwen3.block_count": 2**30}, "block_count is 1073741824, but it has tensors for 1"),
        ({"qwen3.block_count": None}, "it has no qwen3.block_count"),
        ({"tokenizer.ggml.model": "rwkv"}, "tokenizer.ggml.model 'rwkv'.*--tokenizer-path"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "falcon"}, "tokenizer.ggml.pre 'falcon'"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2"}, "merges is empty"),
        ({"tokenizer.ggml.remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
        ({"tokenizer.ggml.scores": [0.0]}, "scores has 1 entries for 48 tokens"),
        ({"tokenizer.ggml.tokens": ["a"] * 48}, "holds a token twice"),
        ({"tokenizer.ggml.bos_token_id": "one"}, "bos_token_id"),
        ({"split.count": 2}, "is part 1 of 2, but its name does not say so"),
    ],
)
def test_metadata_is_refused_by_name_before_any_weight_is_read(edited, fields, named):
    with pytest.raises(LaunchError, match=named):
        open_checkpoint(ModelArgs(model_path=str(edited(fields))))


def quantized(name, rows, fill=0):
    kind = gguf.GGMLQuantizationType[name]
    return np.full(gguf.quant_shape_to_byte_shape((*rows, 256), kind), fill, np.uint8), kind


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({"blk.0.ffn_up.weight": quantized("TQ1_0", [32])}, "type TQ1_0, which blk.0.ffn_up.weight has, is not supp"),
        ({"blk.0.ffn_up.weight": quantized("IQ1_S", [32])}, r"IQ1_S.*\(supported: F32, F16, BF16, Q8_0"),
        ({"blk.0.ffn_up.weight": quantized("Q4_K", [32], 255)}, "ffn_up.weight has a scale that is not finite"),
        ({"blk.0.ffn_up.weight": quantized("Q4_K", [16])}, r"ffn_up.weight has shape \[16, 256\].*\[32, 256\]"),
        ({"output_norm.weight": quantized("Q8_0", [])}, "output_norm.weight, which is not a matrix"),
        ({"blk.0.ffn_up.scale": np.ones(1, np.float32)}, "tensor blk.0.ffn_up.scale in a qwen3 model"),
        ({"blk.0.ffn_up.weight": None}, "no tensor for model.layers.0.mlp.up_proj.weight"),
        ({"token_embd.weight": None}, "no tensor token_embd.weight"),
        ({"rope_freqs.weight": np.ones(3, np.float32)}, "rope_freqs has 3 values, but a head has 8 pairs"),
    ],
)
def test_a_tensor_is_refused_by_name(edited, tensors, named):
    with pytest.raises(LaunchError, match=named):
        load(edited(tensors=tensors))


def test_metadata_without_effect_is_accepted(edited):
    neutral = {"qwen3.expert_count": 0, "qwen3.rope.scaling.type": "none", "qwen3.rope.scaling.factor": 4.0}
    configs = [open_checkpoint(ModelArgs(model_path=str(edited(fields)))).config for fields in (neutral, {"a.b": 1})]
    assert configs[0] == configs[1]


def test_suppressed_tokens_are_read(edited):
    config = open_checkpoint(ModelArgs(model_path=str(edited({"tokenizer.ggml.suppress_tokens": [3, 4]})))).config
    assert config.info("float16", 0).suppressed_token_ids == (3, 4)


@pytest.mark.parametrize(
    ("after", "skip", "patch", "named"),
    [
        (b"", 0, b"<htm", "not a GGUF file"),
        (b"GGUF", 0, b"\1", "GGUF version 1"),
        (b"GGUF", 0, b"\0\0\0\3", "big-endian"),
        (b"GGUF", 4, ABSURD, "the header runs past the end"),
        (b"GGUF", 12, ABSURD, "the header runs past the end"),
        (b"GGUF", 20, ABSURD, "the header runs past the end"),
        (b"general.architecture", 0, b"\x63", "general.architecture has the unknown value type 99"),
        (b"general.architecture", 12, b"\xff", "general.architecture holds text that is not UTF-8"),
        (b"tokenizer.ggml.tokens", 8, ABSURD, "tokens runs past the end"),
        (b"tokenizer.ggml.tokens", 16, ABSURD, "tokens runs past the end"),
        (b"tokenizer.ggml.scores", 8, ABSURD, "scores runs past the end"),
        (b"token_embd.weight", 0, b"\xff", "token_embd.weight has 255 dimensions"),
        (b"token_embd.weight", 4, b"\1", r"token_embd.weight has shape \[48, 257\]"),
        (b"token_embd.weight", 12, ABSURD, "token_embd.weight runs past the end"),
        (b"token_embd.weight", 20, b"\xc8", "type 200"),
        (b"token_embd.weight", 24, ABSURD, "token_embd.weight runs past the end"),
        (b"blk.0.ffn_up.weight", 24, bytes(8), "overlaps another tensor"),
        (b"blk.0.attn_k.weight", -8, b"q", "blk.0.attn_q.weight occurs twice"),
    ],
)
def test_damage_is_named(tmp_path, after, skip, patch, named):
    data = bytearray(sample("qwen3").read_bytes())
    at = data.index(after) + len(after) + skip
    data[at : at + len(patch)] = patch
    (tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(LaunchError, match=named):
        load(tmp_path)


def test_an_absurd_count_is_not_followed_through_a_large_file(tmp_path):
    with (path := tmp_path / "sparse.gguf").open("wb") as file:
        file.write(struct.pack("<4sIQQQ1sIIQ", b"GGUF", 3, 0, 1, 1, b"a", 9, 8, 10**8))
        file.truncate(10**9)
    with pytest.raises(LaunchError, match="a runs past the 64 MiB that a header may take"):
        load(path)


def test_a_file_that_ends_anywhere_is_called_truncated(tmp_path):
    data = sample("qwen3").read_bytes()
    for size in [*range(4, read_header(sample("qwen3")).data_start, 29), len(data) // 2, len(data) - 1]:
        (tmp_path / "model.gguf").write_bytes(data[:size])
        with pytest.raises(LaunchError, match=r"model\.gguf is truncated or damaged"):
            load(tmp_path)


@pytest.mark.parametrize("name", ["qwen2", "wide-llama"])
def test_a_header_with_any_byte_changed_loads_or_is_refused_in_one_line(tmp_path, name):
    data, rng, refused = sample(name).read_bytes(), random.Random(0), 0
    for at in rng.sample(range(read_header(sample(name)).data_start), 100):
        path = tmp_path / f"{at}.gguf"
        path.write_bytes(data[:at] + bytes([rng.choice([0, 1, 255, rng.randrange(256)])]) + data[at + 1 :])
        try:
            load(path, context_length=64)
            load_tokenizer(str(path)).encode("the mill ü")
            load_chat_template(str(path), None)
        except LaunchError as error:
            refused += 1
            assert "\n" not in str(error)
    assert refused > 30
