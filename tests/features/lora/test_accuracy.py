"""Adapters that peft wrote, against peft in float32."""

import numpy as np
import pytest
import torch
from transformers import AutoModel

from headrace.backends.cpu import instruction_sets
from tests.features.lora.cases import FAMILIES, OPTIONS, PROMPT, oracle_with, write_base
from tests.support.adapters import Adapted, set_slot, write_with_peft
from tests.support.checkpoints import write_tiny_llama
from tests.support.embedders import embed, write_modules, write_tiny_bert
from tests.support.oracle import compare, load_oracle
from tests.support.plans import load
from tests.support.rounding import match_kernels

BACKENDS = ("reference", "cpu")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    base = write_base(tmp_path_factory.mktemp("base"), request.param)
    return base, [load(base, backend)[0] for backend in BACKENDS]


@pytest.mark.parametrize("options", OPTIONS)
def test_a_decoder_agrees_with_peft(tmp_path, family, options):
    base, models = family
    oracle = oracle_with(tmp_path, base, options)
    for model in models:
        set_slot(model, 3, tmp_path)  # over the adapter of the test before
        errors, _ = compare(oracle, Adapted(model, 3), PROMPT, 3)
        assert errors.max() < 0.02
        assert compare(oracle, model, PROMPT, 1)[0].max() > 0.2


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_an_adapter_on_a_quantized_model_agrees_with_peft_on_the_same_weights(tmp_path, instruction_set):
    base = write_tiny_llama(tmp_path / "base", vocab_size=331, hidden_size=64, intermediate_size=96)
    model, _ = load(base, instruction_set, quantization="int8")
    rounded = match_kernels(load_oracle(base), model, instruction_set)
    oracle = write_with_peft(tmp_path / "adapter", rounded, task_type="CAUSAL_LM", **OPTIONS["all-linear"])
    set_slot(model, 1, tmp_path / "adapter")
    adapted, plain = (compare(oracle, runner, PROMPT, 3)[0].mean() for runner in (Adapted(model, 1), model))
    tolerance = 0.002 if instruction_set == "avx2" else 0.07  # only AVX2 keeps 15 bits of the activations
    assert adapted < tolerance and plain > 0.7


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_an_embedder_agrees_with_peft(tmp_path, family):
    """The decoder's checkpoint has a head, and so longer names than the model that the adapter was made on."""
    base = write_tiny_bert(tmp_path / "base") if family == "bert" else write_base(tmp_path / "base", family)
    write_modules(base, {"pooling_mode": "mean"})
    encoder = AutoModel.from_pretrained(base, dtype=torch.float32)
    oracle = write_with_peft(tmp_path / "adapter", encoder, target_modules="all-linear")
    expected = oracle(torch.tensor([PROMPT]))[0][0].mean(0).detach().numpy()
    for backend in BACKENDS:
        model, _ = load(base, backend, is_embedding=True)
        set_slot(model, 1, tmp_path / "adapter")
        np.testing.assert_allclose(embed(Adapted(model, 1), [(PROMPT, [])])[0], expected, atol=0.01)
        assert np.abs(embed(model, [(PROMPT, [])])[0] - expected).max() > 0.1
