"""MoE routing, the experts' matmuls, and `head_linear`."""

import numpy as np
import pytest
from msgspec.structs import replace

from headrace.backends.backend import KvShape
from headrace.backends.cpu import CpuBackend
from headrace.backends.ops import Expert, MoeRouting
from headrace.backends.quantized import FP8_32, INT4_OFFSET, MXFP4
from headrace.backends.reference import ReferenceBackend, moe
from tests.backends.cpu.rig import DTYPES, LIMITS, ONE_HEAD, logprobs
from tests.backends.cpu.test_weights import exact_rows, format_name, weights_in
from tests.support.rounding import round_activations

TOKENS, EXPERTS = 200, 12
ROUTINGS = [
    MoeRouting(1),
    MoeRouting(3, renormalize=False),
    MoeRouting(EXPERTS, "sigmoid", scale=2.5),
    MoeRouting(
        4, "sigmoid", scale=2.5, bias=np.linspace(0, 0.3, EXPERTS, dtype=np.float32), num_groups=4, top_k_groups=2
    ),
    MoeRouting(2, bias=np.full(EXPERTS, -1, np.float32), num_groups=EXPERTS, top_k_groups=3),
]


def random_logits():
    """Returns integer router logits, so that there are many ties."""
    return np.random.default_rng(0).integers(-3, 4, (TOKENS, EXPERTS)).astype(np.float32)


def logprobs_of(backend, body, width):
    """Returns a function from tokens to logprobs, whose logits are the output of `body`."""
    ops = backend.ops
    identity = ops.matrix([np.eye(width, dtype=np.float32)])
    compiled = backend.compile(
        lambda c: ops.linear(ops.select_logits_rows(c, body(c)), identity), KvShape.uniform(1, ONE_HEAD), LIMITS
    )
    return lambda tokens: logprobs(compiled, [(0, 0, tokens)], vocabulary=width)


def moe_layer(
    backend,
    routing,
    weight_format=np.float32,
    activation="silu",
    logits=None,
    extras=False,
    change=lambda experts: None,
):
    """With `extras`, the experts have biases and there is a residual."""
    ops, (width, inner) = backend.ops, (37, 21) if weight_format in DTYPES else (64, 96)

    def bias(size, seed):
        return ops.vector(weights_in(np.float32, 1, size, seed)[0]) if extras else None

    def expert(seed):
        gate, up = (weights_in(weight_format, inner, width, each) for each in (seed, seed + 20))
        down = ops.matrix([weights_in(weight_format, width, inner, seed)])
        if activation == "relu2":
            return Expert(ops.matrix([up]), down, bias(inner, seed), bias(width, seed))
        return Expert(ops.gated_matrix(gate, up), down, bias(2 * inner, seed), bias(width, seed))

    experts = list(map(expert, range(EXPERTS)))
    change(experts)
    routing = routing if routing.bias is None else replace(routing, bias=ops.vector(routing.bias))
    moe_weights, rows = ops.moe_weights(experts, routing, activation), ops.matrix([exact_rows(TOKENS, width)])
    router = ops.matrix([random_logits() if logits is None else logits])

    def body(context):
        x = ops.embed(context, rows)
        return ops.fused_moe(x, ops.embed(context, router), moe_weights, x if extras else None)

    return logprobs_of(backend, body, width)


def assert_right_and_the_same_in_any_batch(found, expected, tolerance):
    whole = found(range(TOKENS))
    assert np.abs(whole - expected(range(TOKENS))).mean() < tolerance
    for tokens in [7], [9, 3], range(40, 57), [5] * 130:
        assert np.array_equal(found(tokens), whole[list(tokens)])


@pytest.mark.parametrize("routing", ROUTINGS)
def test_each_routing(backend, routing):
    assert_right_and_the_same_in_any_batch(moe_layer(backend, routing), moe_layer(ReferenceBackend(), routing), 2e-6)


def test_experts_without_a_gate(backend):
    found, expected = (
        moe_layer(each, MoeRouting(3), activation="relu2", extras=True) for each in (backend, ReferenceBackend())
    )
    assert_right_and_the_same_in_any_batch(found, expected, 2e-6)


@pytest.mark.parametrize("weight_format", [DTYPES[0], FP8_32, MXFP4, INT4_OFFSET], ids=format_name)
def test_each_weight_format(backend, weight_format, monkeypatch):
    """The reference rounds its activations as the kernels do. The tolerance allows a few of those roundings to flip."""
    linear, tolerance = moe._linear, 2e-6 if weight_format is FP8_32 else 3e-5
    monkeypatch.setattr(
        moe, "_linear", lambda row, *rest: linear(round_activations(row, weight_format, backend.instruction_set), *rest)
    )
    found, expected = (
        moe_layer(each, MoeRouting(3), weight_format, "clamped", extras=True) for each in (backend, ReferenceBackend())
    )
    assert_right_and_the_same_in_any_batch(found, expected, tolerance)
    many_threads = CpuBackend(5, backend.instruction_set)
    assert np.array_equal(
        moe_layer(many_threads, MoeRouting(3), weight_format, "clamped", extras=True)(range(30)), found(range(30))
    )


@pytest.mark.parametrize("routing", ROUTINGS)
def test_nan_among_the_logits_spoils_that_token_alone(backend, routing):
    logits = random_logits()
    logits[1, 0] = logits[2, -1] = logits[3] = np.nan
    found = moe_layer(backend, routing, logits=logits)(range(5))
    assert np.isnan(found[1:4]).all()
    assert np.array_equal(found[[0, 4]], moe_layer(backend, routing)([0, 4]))


def test_only_the_selected_experts_are_read(backend):
    logits = np.eye(TOKENS, EXPERTS, dtype=np.float32)
    found = moe_layer(
        backend, MoeRouting(1), logits=logits, change=lambda experts: backend.ops.offload([experts[2].up])
    )
    assert np.array_equal(found([0, 1, 3]), moe_layer(backend, MoeRouting(1), logits=logits)([0, 1, 3]))
    with pytest.raises(ValueError, match="released"):
        found([2])


@pytest.mark.parametrize(
    ("routing", "change", "message"),
    [
        (MoeRouting(0), list, "top_k must be between"),
        (MoeRouting(4, num_groups=4), list, "top_k must be between"),
        (MoeRouting(1, num_groups=5), list, "equal groups"),
        (MoeRouting(1, bias=np.zeros(3, np.float32)), list, "vector's size"),
        (MoeRouting(1), list.clear, "top_k must be between"),
        (MoeRouting(1), list.pop, "width"),
        (MoeRouting(1), lambda experts: experts.append(replace(experts.pop(), down=experts[0].up)), "gated"),
    ],
)
def test_a_misshapen_moe_is_refused(routing, change, message):
    with pytest.raises(ValueError, match=message):
        moe_layer(CpuBackend(1), routing, change=change)


@pytest.mark.parametrize("dtype", DTYPES, ids=format_name)
def test_head_linear(backend, dtype):
    def heads(backend):
        ops = backend.ops
        rows, weight = (
            ops.matrix([exact_rows(TOKENS, 3 * 22)]),
            ops.matrix([weights_in(dtype, 19, 22, seed) for seed in range(3)]),
        )
        return logprobs_of(backend, lambda context: ops.head_linear(ops.embed(context, rows), weight), 3 * 19)

    assert_right_and_the_same_in_any_batch(heads(backend), heads(ReferenceBackend()), 2e-6)
