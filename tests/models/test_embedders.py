"""Random encoders and pooled decoders, on the reference backend and on every instruction set."""

import numpy as np
import pytest

from headrace.backends.backend import KvShape
from headrace.backends.cpu import CpuBackend, instruction_sets
from headrace.backends.ops import HeadShape
from headrace.backends.reference import ReferenceBackend
from headrace.config.model_args import ModelArgs
from headrace.core.cache_group import PoolSpec
from headrace.core.errors import LaunchError
from headrace.core.info import Limits
from headrace.core.step import ScheduledRequest
from headrace.runner.embedding import EmbeddingRunner
from headrace.runner.load import load_model
from tests.models.conftest import ODD_SHAPE
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint
from tests.support.embedders import embed, outputs_of, write_modules, write_tiny_bert
from tests.support.plans import run

POOLINGS = {"cls": lambda rows: rows[0], "mean": lambda rows: rows.mean(axis=0), "lasttoken": lambda rows: rows[-1]}
LABELS = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "no", "1": "maybe", "2": "yes"}}
QWEN3 = TINY_LLAMA | ODD_SHAPE | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}


def inputs(typed):
    rng = np.random.default_rng(1)
    generated = [(rng.integers(331, size=n).tolist(), rng.integers(2, size=n).tolist()) for n in (17, 1, 141, 5, 32)]
    return [(ids, types if typed else []) for ids, types in generated]


def write_headless_qwen(folder):
    weights = {name.removeprefix("model."): values for name, values in random_weights(QWEN3).items()}
    del weights["lm_head.weight"]
    return write_checkpoint(folder, QWEN3, weights)


def write_qwen_classifier(folder):
    weights = random_weights(QWEN3)
    weights["score.weight"] = weights.pop("lm_head.weight")[:3].copy()
    return write_checkpoint(folder, QWEN3 | LABELS | {"architectures": ["Qwen3ForSequenceClassification"]}, weights)


def load(folder, backend, threads=2, **args):
    args = ModelArgs(**{"model_path": str(folder), "max_total_tokens": 2048, "is_embedding": True} | args)
    return load_model(args, ReferenceBackend() if backend == "reference" else CpuBackend(threads, backend))


@pytest.fixture(
    scope="module", params=[f"{kind} {mode}" for kind in ("bert", "qwen") for mode in (*POOLINGS, "labels")]
)
def case(request, tmp_path_factory):
    """Returns a checkpoint, some inputs and the vectors that transformers gives for them."""
    folder, (kind, _, mode) = tmp_path_factory.mktemp("embedder"), request.param.partition(" ")
    given = inputs(typed=kind != "qwen")
    if mode == "labels":
        write_tiny_bert(folder, **LABELS) if kind == "bert" else write_qwen_classifier(folder)
        return folder, given, outputs_of(folder, given, classifier=True)
    write_modules((write_tiny_bert if kind == "bert" else write_headless_qwen)(folder), {"pooling_mode": mode})
    return folder, given, list(map(POOLINGS[mode], outputs_of(folder, given)))


@pytest.mark.parametrize("backend", ["reference", *instruction_sets()])
def test_vectors_match_transformers_and_do_not_depend_on_the_batch(case, backend):
    folder, given, expected = case
    # With float16 weights, every instruction set keeps activations in float32.
    found = embed(load(folder, backend, dtype="float16"), given)
    np.testing.assert_allclose(found, expected, atol=0.004)
    together, one_thread = embed(load(folder, backend), given), load(folder, backend, threads=1)
    np.testing.assert_array_equal(
        [embed(one_thread, [one], allocation)[0] for allocation, one in enumerate(given)], together
    )


@pytest.mark.parametrize("backend", instruction_sets())
@pytest.mark.parametrize("activation", ["gelu", "tanh"])
def test_native_activations_match_the_reference(backend, activation):
    values, limits = (
        np.array([[*np.linspace(-9, 9, 999), -1e30, 1e30]], np.float32),
        Limits(16, (PoolSpec(2048),), 1, 16),
    )

    def activations_on(backend):
        ops, table = backend.ops, backend.ops.matrix([values])
        embedder = backend.compile_embedder(
            lambda c: ops.pool(c, ops.activate(ops.embed(c, table), activation), "last"),
            KvShape.uniform(1, HeadShape(1, 1, 2)),
            limits,
        )
        return embed(EmbeddingRunner(embedder, limits), [([0], [])])

    np.testing.assert_allclose(
        activations_on(CpuBackend(1, backend)), activations_on(ReferenceBackend()), atol=1e-6, rtol=1e-6
    )


def test_a_token_type_out_of_range_is_refused_and_harms_no_later_step(tmp_path):
    runner = load(write_tiny_bert(tmp_path), instruction_sets()[0])
    before = embed(runner, inputs(typed=True))
    with pytest.raises(ValueError, match=r"token type 2 is outside \[0, 2\)"):
        embed(runner, [([5], [2])], 10)
    np.testing.assert_array_equal(embed(runner, inputs(typed=True), 20), before)


def test_a_vector_that_is_not_finite_fails_its_input_alone(tmp_path):
    weights = random_weights(QWEN3)
    weights["model.embed_tokens.weight"][7] = np.nan
    runner = load(write_checkpoint(tmp_path, QWEN3, weights), instruction_sets()[0])
    result = run(
        runner, ScheduledRequest(0, 0, 0, [7, 8], ([0],), None), ScheduledRequest(1, 1, 0, [8, 9], ([1],), None)
    )
    assert (result.errors, list(result.embeddings)) == ({0: "the embedding is not finite"}, [1])


def test_a_decoder_that_is_not_causal_embeds_with_bidirectional_attention(tmp_path):
    config, given = QWEN3 | {"is_causal": False}, inputs(typed=False)
    write_modules(write_checkpoint(tmp_path, config, random_weights(config)), {"pooling_mode": "cls"})
    for backend in "reference", instruction_sets()[0]:
        found = embed(load(tmp_path, backend, dtype="float16", is_embedding=False), given)
        np.testing.assert_allclose(found, [rows[0] for rows in outputs_of(tmp_path, given)], atol=0.004)


def test_a_headless_decoder_asks_for_is_embedding(tmp_path):
    with pytest.raises(LaunchError, match="--is-embedding"):
        load(write_headless_qwen(tmp_path), "reference", is_embedding=False)


def test_an_encoder_takes_dummy_weights(tmp_path):
    (vector,) = embed(load(write_tiny_bert(tmp_path, **LABELS), "reference", load_format="dummy"), [([5, 6], [])])
    assert vector.shape == (3,)


def test_a_gpu_refuses_in_one_line(tmp_path):
    class Gpu(ReferenceBackend):
        set_activation_dtype = free_memory = spare_memory = working_memory = staticmethod(lambda *_: 0)

    with pytest.raises(LaunchError, match=r"cuda backend cannot be combined with an embedding model.*--device cpu"):
        load_model(ModelArgs(model_path=str(write_tiny_bert(tmp_path))), Gpu())
