"""The schemes with two levels of scales, and experts whose gate and up projections differ in format."""

import numpy as np
import pytest

from headrace.backends.backend import KvShape
from headrace.backends.cuda.ops import CudaOps
from headrace.backends.ops import Expert, MoeRouting
from headrace.backends.quantized import IQ2_S, IQ3_S, Q2_K, SUPERBLOCK_SCHEMES, dequantize
from headrace.backends.reference import ReferenceBackend
from tests.backends.cpu.rig import LIMITS, ONE_HEAD, logprobs
from tests.backends.cuda.rig import ColdBackend, device
from tests.backends.cuda.test_quantized_matmul import product
from tests.support.superblocks import random_superblocks, scheme_name


@pytest.mark.parametrize("columns", [range(512), range(96, 256)], ids=str)
@pytest.mark.parametrize("scheme", SUPERBLOCK_SCHEMES, ids=scheme_name)
def test_weights_are_kept_compact_read_exactly_and_multiplied(scheme, columns):
    ops, values = CudaOps(device(), deterministic=True), random_superblocks(scheme, 10, 512).columns(columns)
    matrix, x = ops.matrix([values]), np.random.default_rng(0).normal(size=(3, len(columns))).astype(np.float16)
    row_bytes = len(columns) * values.scheme.bits_per_weight / 8 + (0 if scheme.superblock else 4)
    assert sum(each.nbytes for each in matrix.slabs[0] if each is not None) == 10 * row_bytes
    np.testing.assert_array_equal(ops.read_rows(matrix, 0, 3), dequantize(values)[:3])
    expected = x.astype(np.float64) @ dequantize(values).astype(np.float16).T
    np.testing.assert_allclose(product(matrix, x), expected, rtol=0, atol=1e-4)


def test_the_gate_and_up_matrices_of_experts_may_differ_in_format():
    def run(backend):
        ops, rng = backend.ops, np.random.default_rng(0)

        def floats(outputs, inputs, size):
            return ops.matrix([rng.normal(0, size, (outputs, inputs)).astype(np.float16)])

        def expert(seed):
            gate_up = ops.gated_matrix(*(random_superblocks(scheme, 32, 256, seed) for scheme in (IQ2_S, Q2_K)))
            down = random_superblocks(IQ3_S, 256, 256, seed).columns(range(32))
            biases = (ops.vector(rng.normal(0, 0.3, size).astype(np.float32)) for size in (64, 256))
            return Expert(gate_up, ops.matrix([down]), *biases)

        table, router, head = floats(8, 256, 1), floats(3, 256, 0.1), floats(9, 256, 0.3)
        moe_weights = ops.moe_weights(list(map(expert, range(3))), MoeRouting(2), "silu")

        def forward(context):
            x = ops.embed(context, table)
            x = ops.fused_moe(x, ops.linear(x, router), moe_weights)
            return ops.linear(ops.select_logits_rows(context, x), head)

        return logprobs(backend.compile(forward, KvShape.uniform(1, ONE_HEAD), LIMITS), [(0, 0, [1, 5])], vocabulary=9)

    np.testing.assert_allclose(run(ColdBackend()), run(ReferenceBackend()), rtol=0, atol=2e-2, equal_nan=False)
