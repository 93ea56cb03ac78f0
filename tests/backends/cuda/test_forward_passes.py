"""Forward passes with sliding windows, MLA and vision encoder operations, against the reference."""

import numpy as np
import pytest
from msgspec.structs import replace

from headrace.backends.backend import InputEmbeddings, KvShape, LogitsRequest
from headrace.backends.ops import HeadShape, LayerNorm, Norm
from headrace.backends.quantized import INT8
from headrace.backends.reference import ReferenceBackend
from headrace.core.sampling import LogprobOptions, Sampler
from tests.backends.cpu.rig import LIMITS, limits_for, make_batch, page_tables, prompt, windowed_shape
from tests.backends.cuda.rig import ColdBackend, random_codes

WIDTH, VOCABULARY = 32, 67
HEADS, LATENT = HeadShape(2, 1, 16), HeadShape(3, 1, 14, latent=10)
TABLES = np.concatenate([page_tables(1), page_tables(2)])
slow = pytest.mark.slow


class Parts:
    def __init__(self, backend):
        self.ops, self.rng = backend.ops, np.random.default_rng(0)

    def weights(self, outputs, inputs=WIDTH, size=1):
        return self.rng.normal(0, size * inputs**-0.5, (outputs, inputs)).astype(np.float16)

    def matrix(self, outputs, inputs=WIDTH):
        return self.ops.matrix([self.weights(outputs, inputs)])

    def vector(self, size=WIDTH):
        return self.ops.vector(self.rng.uniform(0.5, 1.5, size).astype(np.float32))

    def norm(self, size=WIDTH):
        return Norm(self.vector(size), 1e-5)

    def rotary(self, pairs, axes=None):
        return self.ops.rotary(np.linspace(1, 0.1, pairs, dtype=np.float32), 1.1, axes and np.array(axes, np.int32))


def windowed(backend, window_layers=(0,), layers=2, activation="gelu_tanh"):
    """Like Gemma, with a quantized table, sinks and a rotary of three axes on part of each head."""
    ops, parts = backend.ops, Parts(backend)
    table = ops.matrix([random_codes(parts.rng, INT8, VOCABULARY, WIDTH)])
    qkv, norm, head_norm, sinks = parts.matrix(4 * HEADS.size), parts.norm(), parts.norm(HEADS.size), parts.vector(2)
    up = ops.gated_matrix(parts.weights(WIDTH, size=4), parts.weights(WIDTH, size=4))
    order, rotary = ops.vector(parts.rng.permutation(WIDTH).astype(np.float32)), parts.rotary(5, [0, 1, 1, 2, 2])

    def forward(context):
        x = ops.embed(context, table, WIDTH**0.5)
        for layer in range(layers):
            queries = ops.rope_store(context, ops.linear(x, qkv), layer, HEADS, rotary, head_norm)
            x = ops.rms_norm(ops.attention(context, queries, layer, HEADS, 0.3, 2.0, sinks), norm, x)
        x = ops.select_logits_rows(context, x)
        x = ops.rms_norm(ops.gated_linear(ops.reorder(x, order), up, activation), norm, x)
        return ops.soft_cap(ops.linear(x, table), 2.5)

    kv = windowed_shape(layers, HEADS, 3, window_layers)
    return backend.compile(forward, kv, limits_for(kv))


def latent(backend):
    ops, parts = backend.ops, Parts(backend)
    table, queries, key = parts.matrix(VOCABULARY), parts.matrix(3 * 6), parts.matrix(LATENT.size)
    before, after = (ops.matrix([parts.weights(*shape) for _ in range(3)]) for shape in ((LATENT.size, 6), (5, 10)))
    rotary, norm, head = parts.rotary(2), parts.norm(10), parts.matrix(VOCABULARY, 15)

    def forward(context):
        x = ops.embed(context, table, WIDTH**0.5)
        absorbed = ops.head_linear(ops.linear(x, queries), before)
        rotated = ops.latent_store(context, absorbed, ops.linear(x, key), 0, LATENT, rotary, norm)
        mixed = ops.head_linear(ops.attention(context, rotated, 0, LATENT, 0.3), after)
        return ops.linear(ops.select_logits_rows(context, mixed), head)

    return backend.compile(forward, KvShape.uniform(1, LATENT), LIMITS)


def vision_encoder(backend, pairs):
    ops, parts = backend.ops, Parts(backend)
    first, qkv, out, last = parts.matrix(WIDTH, 7), parts.matrix(4 * HEADS.size), parts.matrix(WIDTH), parts.matrix(5)
    norm, rotary = LayerNorm(parts.norm(), parts.vector()), parts.rotary(pairs, [1, 2] * (pairs // 2))

    def attend(context):
        x = ops.linear(ops.input_embeddings(context, 7), first, norm.bias)
        queries = ops.rope_store(context, ops.linear(ops.layer_norm(x, norm), qkv), 0, HEADS, rotary)
        return ops.linear(ops.bidirectional_attention(context, queries, 0, HEADS, 0.3), out, residual=x)

    def project(context):
        return ops.activate(ops.linear(ops.activate(ops.input_embeddings(context, WIDTH), "gelu"), last), "tanh")

    return backend.compile_encoder([attend, project], KvShape.uniform(1, HEADS), LIMITS)


def batch_of(sequences, groups=1, given=(), width=WIDTH, tables=TABLES):
    """Returns a batch that asks for the last token's logits. With input embeddings it has rotary positions too."""
    rng, count = np.random.default_rng(0), sum(len(tokens) for *_, tokens in sequences)
    logits_request = LogitsRequest(count - 1, Sampler(), LogprobOptions(token_ids=tuple(range(VOCABULARY))))
    batch = make_batch(sequences, [logits_request], tables[:groups])
    if given:
        batch.input_embeddings = InputEmbeddings(
            np.array(given, np.int32), rng.normal(size=(len(given), width)).astype(np.float32)
        )
        batch.rotary_positions = rng.integers(0, 9, (3, count), np.int32)
    return batch


def last_logprobs(compiled, batch):
    return np.array(compiled.launch(batch).wait().logprobs[0].asked)


def assert_alike(models, batches):
    for batch in batches:
        np.testing.assert_allclose(*(last_logprobs(each, batch) for each in models), rtol=0, atol=3e-2, equal_nan=False)


@pytest.mark.parametrize(
    ("deterministic", "options"),
    [(False, {}), pytest.param(True, {"layers": 1, "activation": "clamped"}, marks=slow)],
)
def test_sliding_windows_in_a_pool_of_their_own(deterministic, options):
    backend = ColdBackend(deterministic, [2])
    models = windowed(backend, **options), windowed(ReferenceBackend(), **options)
    step = batch_of([(1, 5, [4])], 2)
    step.rotary_positions = np.array([[7], [1], [3]], np.int32)
    assert_alike(models, [batch_of([(1, 0, prompt(3))], 2), batch_of([(1, 3, [1, 2])], 2, given=[0]), step])
    assert backend._device.replays == 1

    ours, other = models[0], windowed(ColdBackend(deterministic), **options)
    for group, (source, target) in enumerate(zip(ours.pools, other.pools, strict=True)):
        target.write(TABLES[group, 2, :1], source.read(TABLES[group, 1, :1], 5))
    np.testing.assert_array_equal(
        last_logprobs(other, replace(step, batch_slots=step.batch_slots + 1)), last_logprobs(ours, step)
    )


def test_a_group_without_layers_has_pages_of_no_bytes():
    store = windowed(ColdBackend(), layers=1).pools[0]
    assert store.layout.page_bytes == 0 and store.read([3, 4], 20).shape == (2, 1, 0)
    store.write([5, 6], store.read([3, 4], 20))


def test_a_latent_key_is_stored_once_and_attended_to():
    models = latent(ColdBackend(graph_sizes=[2])), latent(ReferenceBackend())
    assert_alike(models, [batch_of([(1, 0, prompt(4))]), batch_of([(1, 4, [4])])])
    assert models[0].pools[0].layout.page_bytes == 16 * KvShape.uniform(1, LATENT).bytes_per_token


@pytest.mark.parametrize("pairs", [8, 0])
def test_a_vision_encoder_keeps_its_keys_between_runs(pairs):
    encoders = vision_encoder(ColdBackend(), pairs), vision_encoder(ReferenceBackend(), pairs)
    runs = [
        (0, batch_of([(0, 0, [0] * 3), (1, 0, [0])], given=range(4), width=7)),
        (1, batch_of([(0, 0, [0] * 2)], given=range(2))),
        (0, batch_of([(3, 3, [0] * 2)], given=range(2), width=7, tables=np.roll(TABLES, 3, axis=1))),
    ]
    for stage, batch in runs:
        found, expected = (each.run(stage, replace(batch, logits_requests=[])) for each in encoders)
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-2, equal_nan=False)
