"""A toy model of any shape, and batches written by hand."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from msgspec.structs import replace

from headrace.backends.backend import Batch, CacheGroup, KvShape, LogitsRequest
from headrace.backends.ops import HeadShape, Norm
from headrace.core.cache_group import CacheKind, PoolSpec
from headrace.core.info import Limits
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import PAGE_TOKENS

BATCH_SLOTS, PAGES_PER_SLOT = 8, 24
PAGES = BATCH_SLOTS * PAGES_PER_SLOT
LIMITS = Limits(PAGES_PER_SLOT * PAGE_TOKENS, (PoolSpec(PAGES * PAGE_TOKENS),), BATCH_SLOTS, 1024)
ONE_HEAD = HeadShape(1, 1, 2)
DTYPES = [ml_dtypes.bfloat16, np.float16, np.float32]
POISON = 0  # a token whose embedding is NaN, and so are its keys and values


@dataclass(frozen=True)
class Shape:
    heads: HeadShape
    hidden: int = 37
    inner: int = 53
    vocabulary: int = 67
    dtype: type = ml_dtypes.bfloat16
    layers: int = 2

    def __str__(self):
        return f"{self.heads.query}x{self.heads.kv}x{self.heads.size}-{np.dtype(self.dtype).name}"


def windowed_shape(layers, heads, window=0, window_layers=(), answer_window=0, int8=False, block=1):
    """Returns a shape with one head shape, and a second cache group if there is a sliding window."""
    others = tuple(layer for layer in range(layers) if not (window and layer in window_layers))
    primary = CacheGroup(CacheKind.ANSWER_WINDOW if answer_window else CacheKind.FULL, others, heads, answer_window)
    sliding = [CacheGroup(CacheKind.SLIDING_WINDOW, window_layers, heads, window)] if window else []
    return KvShape((primary, *sliding), int8, block)


def limits_for(kv, limits=LIMITS):
    """Returns `limits` with an equal pool for each of the shape's groups."""
    return replace(limits, pools=tuple(PoolSpec(limits.max_total_tokens, each.kind, each.window) for each in kv.groups))


def toy_model(backend, shape, int8=False):
    """A decoder that uses every operation. Every other layer has biases and head norms."""
    ops, heads, rng = backend.ops, shape.heads, np.random.default_rng(0)
    query, kv = heads.query * heads.size, heads.kv * heads.size

    def weights(outputs, inputs):
        return rng.normal(0, inputs**-0.5, (outputs, inputs)).astype(shape.dtype)

    def norm(size, wanted=True):
        return Norm(ops.vector(rng.uniform(0.5, 1.5, size).astype(shape.dtype)), 1e-5) if wanted else None

    def bias(size, wanted):
        return ops.vector(rng.normal(0, 0.3, size).astype(shape.dtype)) if wanted else None

    def make_layer(index):
        extras = index % 2 == 0
        first, second = norm(shape.hidden), norm(shape.hidden)
        query_norm, key_norm = norm(heads.size, extras), norm(heads.size, extras)
        qkv = ops.matrix([weights(size, shape.hidden) for size in (query, kv, kv)]), bias(query + 2 * kv, extras)
        out = ops.matrix([weights(shape.hidden, query)]), bias(shape.hidden, extras)
        up = ops.gated_matrix(weights(shape.inner, shape.hidden), weights(shape.inner, shape.hidden))
        up_bias = bias(2 * shape.inner, extras)
        down = ops.matrix([weights(shape.hidden, shape.inner)]), bias(shape.hidden, extras)

        def layer(context, x):
            projected = ops.linear(ops.rms_norm(x, first), *qkv)
            queries = ops.rope_store(context, projected, index, heads, rotary, query_norm, key_norm)
            x = ops.linear(ops.attention(context, queries, index, heads, 2 * heads.size**-0.5), *out, residual=x)
            return ops.linear(ops.gated_linear(ops.rms_norm(x, second), up, "silu", up_bias), *down, residual=x)

        return layer

    embeddings = weights(shape.vocabulary, shape.hidden)
    embeddings[POISON] = np.nan
    table, head = ops.matrix([embeddings]), ops.matrix([weights(shape.vocabulary, shape.hidden)])
    rotary = ops.rotary((1000.0 ** -np.linspace(0, 1, heads.size // 2)).astype(np.float32), 1.1)
    layers, last = [make_layer(index) for index in range(shape.layers)], norm(shape.hidden)

    def forward(context):
        x = ops.embed(context, table)
        for layer in layers:
            x = layer(context, x)
        return ops.linear(ops.rms_norm(ops.select_logits_rows(context, x), last), head)

    return backend.compile(forward, KvShape.uniform(shape.layers, heads, int8), LIMITS)


def fixed_logits_model(backend, logits):
    """A model that gives `logits` at every position. Its only token is 0."""
    ops = backend.ops
    table, head = ops.matrix([np.zeros((1, 1), np.float32)]), ops.matrix([np.zeros((len(logits), 1), np.float32)])
    bias = ops.vector(np.array(logits, np.float32))

    def forward(context):
        return ops.linear(ops.select_logits_rows(context, ops.embed(context, table)), head, bias)

    return backend.compile(forward, KvShape.uniform(1, ONE_HEAD), LIMITS)


def page_tables(seed=None):
    """Gives each batch slot its own pages: in order, or shuffled by `seed`."""
    pages = np.arange(PAGES) if seed is None else np.random.default_rng(seed).permutation(PAGES)
    return pages.astype(np.int32).reshape(1, BATCH_SLOTS, PAGES_PER_SLOT)


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(1, Shape.vocabulary, length).tolist()


def make_batch(sequences, logits_requests, tables=None):
    """Each of `sequences` is `(batch_slot, start_position, tokens)`."""
    rows, starts, tokens = zip(*sequences, strict=True)
    return Batch(
        np.concatenate(tokens).astype(np.int32),
        np.cumsum([0, *map(len, tokens)]).astype(np.int32),
        np.array(starts, np.int32),
        np.array(rows, np.int32),
        page_tables() if tables is None else tables,
        logits_requests,
    )


def logprobs(compiled, sequences, tables=None, vocabulary=Shape.vocabulary, read=None, answer_windows=None):
    """Every logprob after each token in `read` (by default, all), or NaN where the logits are not numbers."""
    options = LogprobOptions(token_ids=tuple(range(vocabulary)))
    read = range(sum(len(tokens) for *_, tokens in sequences)) if read is None else read
    batch = make_batch(sequences, [LogitsRequest(i, Sampler(), options) for i in read], tables)
    batch.group_inputs = {0: answer_windows} if answer_windows else {}
    sampler_output = compiled.launch(batch).wait()
    found = np.full((len(read), vocabulary), np.nan)
    for index, scores in sampler_output.logprobs.items():
        found[index] = scores.asked
    return found
