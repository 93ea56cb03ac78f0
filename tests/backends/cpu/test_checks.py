"""Native code refuses what would take it out of bounds."""

import numpy as np
import pytest
from msgspec.structs import replace

from headrace.backends.backend import KvShape, LogitsRequest
from headrace.backends.cpu import CpuBackend, instruction_sets
from headrace.backends.ops import HeadShape, Norm
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import LogitEdits
from tests.backends.cpu.rig import BATCH_SLOTS, LIMITS, ONE_HEAD, PAGES, Shape, make_batch, page_tables, toy_model

V = Shape.vocabulary


def ints(*values):
    return np.array(values, np.int32)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": ints(1, V, 1)}, f"token {V} is outside"),
        ({"tokens": ints(1, -1, 1)}, "token -1 is outside"),
        ({"tokens": np.ones(2000, np.int32), "query_start_loc": ints(0, 2000)}, "token count 2000"),
        ({"query_start_loc": ints(0, 4)}, "query_start_loc must ascend"),
        (
            {"query_start_loc": ints(0, 5, 3), "start_positions": ints(0, 0), "batch_slots": ints(0, 1)},
            "query_start_loc must ascend",
        ),
        ({"query_start_loc": ints()}, "one more entry"),
        ({"batch_slots": ints()}, "a start position and a batch slot"),
        ({"batch_slots": ints(BATCH_SLOTS)}, f"batch slot {BATCH_SLOTS} is outside"),
        ({"start_positions": ints(-1)}, "position -1"),
        ({"start_positions": ints(LIMITS.context_length - 2)}, "sequence length"),
        ({"page_tables": page_tables() + PAGES}, f"page {PAGES} is outside"),
        ({"page_tables": page_tables() - 1}, "page -1 is outside"),
        ({"page_tables": zeros(1, BATCH_SLOTS, 0, dtype=np.int32)}, "position 0"),
        ({"logits_requests": [LogitsRequest(3, 1)]}, "logits request index 3"),
        ({"logits_requests": [LogitsRequest(1, 1), LogitsRequest(1, 1)]}, "must be ascending"),
        ({"logits_requests": [LogitsRequest(2, V)]}, "target token"),
        ({"logits_requests": [LogitsRequest(2, Sampler(logit_bias=((V, 1.0),)))]}, "biased token"),
        ({"logits_requests": [LogitsRequest(2, Sampler(), edits=LogitEdits([-1]))]}, "penalized token"),
        ({"logits_requests": [LogitsRequest(2, Sampler(), edits=LogitEdits([], frozenset({V})))]}, "banned token"),
        ({"logits_requests": [LogitsRequest(2, Sampler(), LogprobOptions(token_ids=(V,)))]}, "logprob token"),
        ({"logits_requests": [LogitsRequest(2, Sampler(), LogprobOptions(top=-1))]}, "top logprobs"),
        ({"logits_requests": [LogitsRequest(2, Sampler(float("nan")))]}, "sampling parameter"),
        ({"logits_requests": [LogitsRequest(2, Sampler(1.0, top_p=float("nan")))]}, "sampling parameter"),
    ],
)
def test_a_bad_batch_raises_and_the_next_one_runs(change, message):
    compiled = toy_model(CpuBackend(2), Shape(HeadShape(2, 1, 4)))
    batch = make_batch([(0, 0, [1, 2, V - 1])], [LogitsRequest(2, Sampler(), LogprobOptions())])
    before = compiled.launch(batch).wait()
    with pytest.raises(ValueError, match=message):
        compiled.launch(replace(batch, **change))
    assert compiled.launch(batch).wait() == before


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda ops, c, x: ops.linear(x, ops.matrix([zeros(6, 5)])), "width"),
        (lambda ops, c, x: ops.linear(x, ops.matrix([zeros(6, 6)]), ops.vector(zeros(5))), "vector's size"),
        (lambda ops, c, x: ops.linear(x, ops.matrix([zeros(5, 6)]), residual=x), "width"),
        (lambda ops, c, x: ops.linear(x, ops.gated_matrix(zeros(6, 6), zeros(6, 6))), "gated"),
        (lambda ops, c, x: ops.rms_norm(x, Norm(ops.vector(zeros(7)), 1e-5)), "width"),
        (lambda ops, c, x: ops.rope_store(c, x, 1, ONE_HEAD, ops.rotary(zeros(1), 1)), "layer 1"),
        (lambda ops, c, x: ops.rope_store(c, x, 0, ONE_HEAD, ops.rotary(zeros(2), 1)), "width"),
        (lambda ops, c, x: ops.attention(c, x, 0, HeadShape(3, 1, 2), 1), "KV pool was made for"),
        (lambda ops, c, x: ops.matrix([zeros(2, 3), zeros(2, 4)]), "same number of inputs"),
        (lambda ops, c, x: ops.matrix([zeros(2, 3, dtype=np.float64)]), "float64"),
        (lambda ops, c, x: ops.matrix([zeros(0, 3)]), "empty"),
        (lambda ops, c, x: ops.gated_matrix(zeros(2, 3), zeros(3, 3)), "one shape"),
    ],
)
def test_a_misshapen_model_is_refused(body, message):
    backend = CpuBackend(1)
    ops = backend.ops

    def forward(context):
        x = body(ops, context, ops.embed(context, ops.matrix([zeros(4, 6)])))
        return ops.linear(ops.select_logits_rows(context, x), ops.matrix([zeros(4, x.node.width)]))

    with pytest.raises(ValueError, match=message):
        backend.compile(forward, KvShape.uniform(1, ONE_HEAD), LIMITS)


def test_a_pass_must_end_in_logits():
    backend = CpuBackend(1)
    table = backend.ops.matrix([zeros(4, 6)])
    with pytest.raises(ValueError, match="must end with"):
        backend.compile(lambda context: backend.ops.embed(context, table), KvShape.uniform(1, ONE_HEAD), LIMITS)


def test_the_best_instruction_set_is_the_default():
    assert instruction_sets()[-1] == "portable"
    assert CpuBackend(2).description == f"cpu ({instruction_sets()[0]}, 2 threads)"
    assert CpuBackend(1, "portable").description == "cpu (portable, 1 thread)"


def test_impossible_settings_are_refused():
    with pytest.raises(ValueError, match=r"'mmx', only .*portable"):
        CpuBackend(1, "mmx")
    with pytest.raises(ValueError, match="threads"):
        CpuBackend(0)


@pytest.mark.parametrize("pages", [[-1], [PAGES], [0, 1]])
def test_bytes_go_only_to_pages_that_exist_and_that_they_fill(pages):
    kv = toy_model(CpuBackend(1), Shape(ONE_HEAD)).pools[0]
    with pytest.raises(ValueError, match="page"):
        kv.write(pages, kv.read([0], 1))
