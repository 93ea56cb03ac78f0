"""GGUF files that llama.cpp wrote, against its own output. `samples.py` says how they were made."""

import gguf
import numpy as np
import pytest

from headrace.backends.cpu import instruction_sets
from headrace.backends.dtypes import widen
from headrace.backends.quantized import dequantize
from headrace.config.model_args import ModelArgs
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.models.loading.gguf.blocks import TYPES
from headrace.models.weights.storage import Precision
from headrace.text.chat.template import load_chat_template
from headrace.text.tokenizer import load_tokenizer
from tests.models.gguf.samples import FOLDER, MODELS, PROMPT, answers, sample
from tests.support.checkpoints import random_weights, write_checkpoint
from tests.support.oracle import load_oracle, single_token_errors
from tests.support.plans import generate, load
from tests.support.rounding import match_kernels


def errors(path, name, backend="reference", **args):
    expected = answers(name)
    scored, _ = generate(load(path, backend, **args)[0], expected["prompt"] + expected["tokens"], 1)
    return np.abs(np.array([each.logprob for each in scored[-len(expected["tokens"]) :]]) - expected["logprobs"])


def test_the_samples_hold_every_type_with_float16_scales():
    """test_blocks.py and the tests marked `llama_cpp` cover the types that keep two levels of scales."""
    types = {tensor.tensor_type.name for path in FOLDER.glob("*.gguf") for tensor in gguf.GGUFReader(path).tensors}
    schemes = {kind.name: kind.block_format.scheme for kind in TYPES.values() if kind.block_format}
    assert types >= {name for name, scheme in schemes.items() if scheme.factor == "none"}


@pytest.mark.parametrize("name", MODELS)
def test_ids_and_logprobs_are_those_of_llama_cpp(name):
    assert load_tokenizer(str(sample(name))).encode(PROMPT) == answers(name)["prompt"]
    assert errors(sample(name), name).max() < 0.01


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("name", MODELS)
def test_the_cpu_backend_differs_only_by_its_rounded_activations(tmp_path, name, instruction_set):
    (_, config), (model, _) = MODELS[name], load(sample(name), instruction_set)
    oracle = load_oracle(write_checkpoint(tmp_path, config, random_weights(config)))
    assert np.median(single_token_errors(match_kernels(oracle, model, instruction_set), model, range(12))) < 1e-4
    assert errors(sample(name), name, instruction_set).max() < 0.1  # llama.cpp's logprobs had float32 activations


@pytest.mark.parametrize("name", ["biased-llama", "wide-llama", "qwen2"])
def test_rope_scaling_matters_to_those_logprobs_and_can_be_overridden(name):
    assert errors(sample(name), name, json_model_override_args={"rope_scaling": {}}).max() > 0.1


@pytest.mark.parametrize("name", MODELS)
def test_tensors_have_the_originals_names_and_about_their_values(name):
    original, tensors = random_weights(MODELS[name][1]), open_checkpoint(ModelArgs(model_path=str(sample(name))))
    tensors = tensors.open_tensors()
    assert tensors.shapes() == {key: values.shape for key, values in original.items()}
    for key, values in original.items():
        error = widen(dequantize(tensors.read(key, values.shape))) - widen(values)
        assert np.linalg.norm(error) < 0.12 * np.linalg.norm(widen(values)), key


@pytest.mark.parametrize("name", MODELS)
def test_weights_stay_quantized_and_take_what_was_estimated(name):
    estimate = open_checkpoint(ModelArgs(model_path=str(sample(name)))).open_tensors().nbytes(Precision())
    taken = load(sample(name))[1].model.weight_bytes
    assert estimate == pytest.approx(taken, rel=0.1)
    assert taken < 1.1 * sum(path.stat().st_size for path in FOLDER.glob(f"{name}*"))


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_floats_are_read_in_each_width(edited, kind):
    kind = gguf.GGMLQuantizationType[kind]
    tensors = {
        tensor.name: (gguf.quantize(gguf.dequantize(tensor.data, tensor.tensor_type), kind), kind)
        for tensor in gguf.GGUFReader(sample("wide-llama")).tensors
    }
    path = edited({"general.alignment": 256}, tensors, "wide-llama")
    assert errors(path, "wide-llama").max() < (0.05 if kind.name == "BF16" else 0.01)  # bfloat16 rounds the weights
    assert load(path, quantization="int8")[1].model.dtype == "int8"


def test_the_file_gives_the_special_tokens_and_the_sampling_defaults(edited):
    model = load(edited({"tokenizer.ggml.eot_token_id": 7}))[1].model
    assert (model.architectures, model.vocab_size) == (("Qwen3ForCausalLM",), 48)
    assert (model.bos_token_id, model.eos_token_ids) == (1, (2, 7))
    assert model.sampling_defaults == {"temperature": 0.7, "top_k": 20}


def test_one_bias_does_not_require_the_others(edited):
    path = edited(tensors={"blk.0.attn_v.bias": np.zeros(16, np.float32)}, name="wide-llama")
    assert errors(path, "wide-llama").max() < 0.01


def test_a_file_that_pools_its_last_token_embeds(edited):
    config = open_checkpoint(ModelArgs(model_path=str(edited({"qwen3.pooling_type": 3})))).config
    assert (config.embedding.pooling, config.embedding.width) == ("last", 256)


def test_a_reranker_scores_yes_against_no_with_the_files_template(edited):
    rows = np.random.default_rng(0).standard_normal((2, 256), np.float32)
    fields = {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}
    fields["tokenizer.chat_template.rerank"] = '{{ "é" }}\n{query} {other}\\n{document}\n\n'
    path = edited(fields, {"cls.output.weight": rows, "output.weight": None})
    checkpoint = open_checkpoint(ModelArgs(model_path=str(path)))
    embedding = checkpoint.config.embedding
    assert (embedding.pooling, embedding.width, embedding.sigmoid) == ("last", 1, True)
    assert np.array_equal(checkpoint.open_tensors().read("score.weight", (1, 256)), [rows[0] - rows[1]])
    messages = [{"role": "user", "content": text} for text in ("{document}", "Paris")]
    assert load_chat_template(str(path), None).render(messages) == '{{ "é" }}\n{document} {other}\\nParis\n\n'
