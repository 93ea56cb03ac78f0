"""MoE routing and the grouped matmul, against the reference."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from headrace.backends.backend import KvShape
from headrace.backends.cuda.kernels.fused_moe import route
from headrace.backends.ops import Expert, MoeRouting
from headrace.backends.quantized import INT5_OFFSET, MXFP4
from headrace.backends.reference import ReferenceBackend
from headrace.backends.reference.moe import route as reference_route
from tests.backends.cpu.rig import LIMITS, ONE_HEAD, POISON, logprobs, prompt
from tests.backends.cuda.rig import ColdBackend, device, random_codes

WIDTH, INNER, VOCABULARY = 32, 96, 67
GROUPED = MoeRouting(
    3, "sigmoid", scale=2.5, bias=np.linspace(-0.9, -0.6, 15, dtype=np.float32), num_groups=3, top_k_groups=2
)


def routed(logits, routing, num_valid):
    torch_device = device().torch_device
    bias = None if routing.bias is None else torch.from_numpy(routing.bias).to(torch_device)
    valid = torch.tensor([num_valid], device=torch_device).int()
    routes = route(torch.from_numpy(logits).to(torch_device), valid, routing, bias, expert_scales=None)
    chosen = np.full(routes.weights.numel(), -1)
    for expert, (pairs, length) in enumerate(zip(routes.lists.tolist(), routes.lengths.tolist(), strict=True)):
        chosen[pairs[:length]] = expert
    return chosen.reshape(len(logits), -1), routes.weights.cpu().numpy()


@pytest.mark.parametrize(
    "routing",
    [
        MoeRouting(3),
        MoeRouting(1, renormalize=False),
        GROUPED,
        replace(GROUPED, bias=None, num_groups=15, top_k_groups=4),
    ],
)
def test_routing_matches_the_reference_in_ties_and_skips_padding(routing):
    logits = np.random.default_rng(0).normal(size=(7, 15)).astype(np.float32)
    logits[0], logits[1], logits[5, 3] = 0, logits[1].round(), np.nan
    chosen, weights = routed(logits, routing, num_valid=6)
    for row in range(5):
        experts, expected_weights = reference_route(logits[row], routing)
        assert chosen[row].tolist() == experts.tolist()
        np.testing.assert_allclose(weights[row], expected_weights, rtol=1e-5)
    assert np.isnan(weights[5]).all() and (chosen[5] >= 0).all() and (chosen[6] < 0).all()


class Layer:
    """No token chooses the last expert, whose bias is NaN. Quantized experts have gpt-oss's gate."""

    def __init__(self, backend, scheme):
        ops, rng = backend.ops, np.random.default_rng(0)

        def weights(outputs, inputs, scheme=scheme):
            if scheme:
                return random_codes(rng, scheme, outputs, inputs)
            return rng.normal(0, inputs**-0.5, (outputs, inputs)).astype(np.float16)

        def expert(level):
            up, down = ops.gated_matrix(weights(INNER, WIDTH), weights(INNER, WIDTH)), weights(WIDTH, INNER)
            biases = (ops.vector(rng.normal(level, 0.3, size).astype(np.float32)) for size in (2 * INNER, WIDTH))
            return Expert(up, ops.matrix([down]), *biases)

        embeddings = weights(VOCABULARY, WIDTH, None) * 6
        embeddings[POISON] = np.nan
        table, router, head = (ops.matrix([each]) for each in (embeddings, weights(4, WIDTH, None), weights(9, WIDTH)))
        shun = ops.vector(np.array([0, 0, 0, -50], np.float32))
        self.experts = [expert(level) for level in (0, 0, 0, np.nan)]
        moe_weights = ops.moe_weights(self.experts, MoeRouting(2), "clamped" if scheme else "silu")

        def forward(context):
            x = ops.embed(context, table)
            x = ops.fused_moe(
                x, ops.linear(x, router, shun), moe_weights, ops.embed(context, table) if scheme else None
            )
            return ops.linear(ops.select_logits_rows(context, x), head)

        self.ops, self.compiled = ops, backend.compile(forward, KvShape.uniform(1, ONE_HEAD), LIMITS)

    def __call__(self, tokens, read):
        return logprobs(self.compiled, [(0, 0, tokens)], vocabulary=9, read=read)


@pytest.mark.parametrize(
    "scheme", [MXFP4, *(pytest.param(each, marks=pytest.mark.slow) for each in (None, INT5_OFFSET))]
)
def test_a_token_gets_the_same_bits_in_a_prompt_and_in_a_padded_graph(scheme):
    # Some expert gets more than a tile.
    backend, tokens, read = ColdBackend(True, [4]), [*prompt(26), POISON], [0, 25, 26]
    ours, reference = Layer(backend, scheme), Layer(ReferenceBackend(), scheme)
    found = ours(tokens, read)
    assert np.isfinite(found[:2]).all() and np.isnan(found[2]).all()
    np.testing.assert_allclose(found, reference(tokens, read), rtol=0, atol=2e-2)
    np.testing.assert_array_equal(ours([tokens[0], tokens[25]], [0, 1]), found[:2])
    assert backend._device.replays == 1


def test_experts_are_found_after_they_have_moved_and_changed():
    layers = Layer(ColdBackend(), None), Layer(ReferenceBackend(), None)
    for layer in layers:
        layer.ops.offload([matrix for expert in layer.experts for matrix in (expert.up, expert.down)])()
        for expert in layer.experts[:2]:
            layer.ops.prepare_matrix_update(expert.down, 0, np.eye(WIDTH, INNER, dtype=np.float16))()
    np.testing.assert_allclose(*(layer([5], [0]) for layer in layers), rtol=0, atol=2e-2, equal_nan=False)
