"""Gated activations, norms, soft caps, input embeddings and M-RoPE, in a decoder and in an encoder's stages."""

import numpy as np
import pytest
from msgspec.structs import replace

from headrace.backends.backend import InputEmbeddings, KvShape, LogitsRequest
from headrace.backends.cpu import CpuBackend
from headrace.backends.ops import HeadShape, LayerNorm, Norm
from headrace.backends.reference import ReferenceBackend
from headrace.core.sampling import LogprobOptions, Sampler
from tests.backends.cpu.rig import LIMITS, make_batch, prompt

HEADS, WIDTH, VOCABULARY = HeadShape(2, 1, 12), 24, 67
KV = KvShape.uniform(1, HEADS)


class Parts:
    def __init__(self, backend):
        self.ops, self.rng = backend.ops, np.random.default_rng(0)
        self.qkv, self.norm = self.matrix(4 * HEADS.size), Norm(self.vector(), 1e-5)
        self.rotary = self.ops.rotary(np.linspace(1, 0.1, 5, dtype=np.float32), 1, np.array([0, 1, 1, 2, 2], np.int32))

    def weights(self, outputs, size=WIDTH**-0.5):
        return self.rng.normal(0, size, (outputs, WIDTH)).astype(np.float32)

    def matrix(self, outputs):
        return self.ops.matrix([self.weights(outputs)])

    def vector(self):
        return self.ops.vector(self.weights(1, 1)[0])

    def queries(self, context, x):
        return self.ops.rope_store(context, self.ops.linear(x, self.qkv), 0, HEADS, self.rotary)


def decoder(backend, activation="silu"):
    ops, parts = backend.ops, Parts(backend)
    table, up = parts.matrix(VOCABULARY), ops.gated_matrix(parts.weights(WIDTH, 1), parts.weights(WIDTH, 1))
    order = ops.vector(parts.rng.permutation(WIDTH).astype(np.float32))

    def forward(context):
        x = ops.embed(context, table, WIDTH**0.5)
        x = ops.rms_norm(ops.attention(context, parts.queries(context, x), 0, HEADS, 0.3), parts.norm, x)
        x = ops.rms_norm(ops.gated_linear(ops.reorder(x, order), up, activation), parts.norm, x)
        return ops.soft_cap(ops.linear(ops.select_logits_rows(context, x), table), 2.5)

    compiled = backend.compile(forward, KV, LIMITS)
    return lambda batch: np.array([scores.asked for scores in compiled.launch(batch).wait().logprobs.values()])


def encoder(backend):
    ops, parts = backend.ops, Parts(backend)
    norm, last = LayerNorm(parts.norm, parts.vector()), parts.matrix(5)

    def attend(context):
        x = ops.layer_norm(ops.input_embeddings(context, WIDTH), norm)
        return ops.bidirectional_attention(context, parts.queries(context, x), 0, HEADS, 0.3)

    def project(context):
        return ops.activate(ops.linear(ops.input_embeddings(context, WIDTH), last), "gelu_tanh")

    return backend.compile_encoder([attend, project], KV, LIMITS)


def batch_of(lengths, given=None, logits_requests=False):
    """A sequence's tokens, input embeddings and positions depend only on its length."""
    options, total = LogprobOptions(token_ids=tuple(range(VOCABULARY))), sum(lengths)
    asked = [LogitsRequest(index, Sampler(), options) for index in range(total if logits_requests else 0)]
    batch = make_batch([(slot, 0, prompt(length)) for slot, length in enumerate(lengths)], asked)
    noise = np.concatenate([np.random.default_rng(length).normal(size=(length, WIDTH + 3)) for length in lengths])
    indexes = np.arange(total, dtype=np.int32) if given is None else np.array(given, np.int32)
    batch.input_embeddings = InputEmbeddings(indexes, noise[indexes, :WIDTH].astype(np.float32))
    batch.rotary_positions = np.ascontiguousarray(np.abs(noise[:, WIDTH:].T) * 9, np.int32)
    return batch


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "clamped"])
def test_a_decoder_agrees_with_the_reference(backend, activation):
    found, expected = decoder(backend, activation), decoder(ReferenceBackend(), activation)
    batch = batch_of([30, 7], given=[2, 3, 4, 31], logits_requests=True)
    for each in batch, replace(batch, input_embeddings=None, rotary_positions=None):
        np.testing.assert_allclose(found(each), expected(each), atol=1e-2)
    assert np.array_equal(found(batch_of([7], given=[1], logits_requests=True)), found(batch)[30:])


@pytest.mark.parametrize("stage", [0, 1])
def test_an_encoders_stage_agrees_with_the_reference_whatever_its_neighbours(backend, stage):
    stages, batch = encoder(backend), batch_of([270, 1, 19])
    found = stages.run(stage, batch)
    stages.run(1 - stage, batch)
    np.testing.assert_allclose(found, encoder(ReferenceBackend()).run(stage, batch), atol=5e-3 if stage == 0 else 1e-5)
    assert np.array_equal(stages.run(stage, batch_of([19])), found[271:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_embeddings": None}, "an input embedding for each token"),
        (
            {"input_embeddings": InputEmbeddings(np.zeros(2, np.int32), np.zeros((2, WIDTH), np.float32))},
            "an input embedding for each token",
        ),
        ({"input_embeddings": InputEmbeddings(np.arange(2, dtype=np.int32), np.zeros((2, 5), np.float32))}, "width"),
        (
            {"input_embeddings": InputEmbeddings(np.array([0, 2], np.int32), np.zeros((2, WIDTH), np.float32))},
            "input embedding index 2",
        ),
        ({"rotary_positions": np.zeros((3, 1), np.int32)}, "three rotary positions"),
        ({"page_tables": np.zeros((2, 1, 1), np.int32)}, "each group"),
    ],
)
def test_a_bad_batch_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        encoder(CpuBackend(1)).run(0, replace(batch_of([2]), **change))
