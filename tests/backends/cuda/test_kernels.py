"""Whole passes of a toy decoder that uses every operation, against the reference."""

import numpy as np
import pytest

from headrace.backends.dtypes import round_to_bfloat16, widen
from headrace.backends.ops import HeadShape
from headrace.backends.reference import ReferenceBackend
from tests.backends.cpu.rig import POISON, Shape, logprobs, page_tables, prompt, toy_model
from tests.backends.cuda.rig import DTYPES, ON_GPU, ColdBackend

slow = pytest.mark.slow
TABLES = page_tables(seed=1)
SMALL = Shape(HeadShape(4, 2, 16), dtype=np.float16)
PLAIN = [Shape(HeadShape(6, 2, 10), dtype=dtype) for dtype in DTYPES]
ODD = [
    Shape(HeadShape(1, 1, 2), dtype=np.float16, layers=1),
    Shape(HeadShape(14, 2, 64), hidden=128, inner=1100, dtype=np.float16, layers=1),
    Shape(HeadShape(9, 9, 80), hidden=1100, dtype=np.float16, layers=1),
    Shape(HeadShape(71, 1, 16), dtype=np.float16, layers=1),
    Shape(HeadShape(2, 1, 256), dtype=np.float16, layers=1),
]


def assert_close(found, expected, dtype=np.float16):
    assert not np.isnan(expected).any()
    tolerance = {"float32": 5e-3, "float16": 2e-2, "bfloat16": 0.2}[np.dtype(dtype).name]
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def last_tokens(sequences):
    return (np.cumsum([len(tokens) for *_, tokens in sequences]) - 1).tolist()


@pytest.mark.parametrize(
    ("shape", "deterministic"),
    [
        (PLAIN[0], False),
        *(pytest.param(shape, False, marks=slow) for shape in PLAIN[1:] + ODD),
        # The mode changes only the matmul and attention's tile, which few shapes are needed to cover.
        *(pytest.param(shape, True, marks=slow) for shape in (PLAIN + ODD if ON_GPU else [PLAIN[1], ODD[-1]])),
    ],
    ids=str,
)
def test_ragged_mixed_steps_match_the_reference(shape, deterministic):
    # The interpreter's time goes by the token, so there the odd shapes cross a page and no more.
    first, second = (45, 23) if ON_GPU or shape in PLAIN else (13, 5)
    steps = [
        [(0, 0, prompt(first)), (3, 0, prompt(1, 1)), (5, 0, prompt(4, 2))],
        [(3, 1, [9]), (5, 4, [4]), (0, first, prompt(second, 3))],
        [(0, first + second, [7]), (5, 5, [8]), (3, 2, [6])],
    ]
    ours, reference = toy_model(ColdBackend(deterministic, [4]), shape), toy_model(ReferenceBackend(), shape)
    for sequences in steps:
        read = sorted({0, 1, *last_tokens(sequences)})
        expected = logprobs(reference, sequences, TABLES, read=read)
        assert_close(logprobs(ours, sequences, TABLES, read=read), expected, shape.dtype)


def test_bfloat16_weights_arrive_bit_for_bit():
    parts = np.split(round_to_bfloat16(np.random.default_rng(0).standard_normal((5, 3), np.float32)), [2])
    parts[0].flags.writeable = False
    np.testing.assert_array_equal(ColdBackend().ops.matrix(parts).values.float().cpu(), widen(np.concatenate(parts)))


def test_a_later_sequence_reads_the_pages_that_an_earlier_one_writes():
    tables = TABLES.copy()
    tables[0, 1, 0] = tables[0, 0, 0]
    sequences = [(0, 0, prompt(17)), (1, 16, [5])]
    found, expected = (
        logprobs(toy_model(backend, SMALL), sequences, tables, read=[16, 17])
        for backend in (ColdBackend(), ReferenceBackend())
    )
    assert_close(found, expected)


def test_a_broken_token_harms_neither_its_prefix_nor_its_neighbours():
    sequences = [(0, 0, [*prompt(16), POISON, 3]), (1, 0, [4])]
    found, expected = (
        logprobs(toy_model(backend, SMALL), sequences, TABLES, read=[15, 16, 17, 18])
        for backend in (ColdBackend(), ReferenceBackend())
    )
    assert np.isnan(found[1:3]).all()
    assert_close(found[[0, 3]], expected[[0, 3]])


def test_padding_writes_to_the_scratch_page_alone():
    compiled = toy_model(ColdBackend(graph_sizes=[4]), SMALL)
    logprobs(compiled, [(2, 0, [5])], TABLES)
    for keys, values in compiled.inner._state.layer_kv.values():
        for half in keys, values:
            written = ~half[:-1].isnan().all(-1).all(1)
            assert written.nonzero().tolist() == [[TABLES[0, 2, 0], 0]]


@slow
def test_deterministic_answers_do_not_depend_on_batch_chunking_or_pages():
    tokens, shape = (
        prompt(70),
        Shape(HeadShape(6, 2, 16), hidden=80, dtype=DTYPES[-1] if len(DTYPES) > 2 else np.float16),
    )
    read = [20, 63, 64, 69]
    whole = logprobs(toy_model(ColdBackend(True), shape), [(0, 0, tokens)], read=read)

    compiled = toy_model(ColdBackend(True, [2]), shape)
    splits = [
        logprobs(compiled, [(1, 0, prompt(3, 1)), (4, 0, tokens[:21])], TABLES, read=[23]),
        logprobs(compiled, [(4, 21, tokens[21:64]), (1, 3, [2])], TABLES, read=[42]),
        logprobs(compiled, [(4, 64, tokens[64:65])], TABLES, read=[0]),
    ]
    shared_prefix = TABLES.copy()
    shared_prefix[0, 7, :4] = TABLES[0, 4, :4]
    splits.append(logprobs(compiled, [(7, 64, tokens[64:])], shared_prefix, read=[5]))
    assert not np.isnan(whole).any()
    np.testing.assert_array_equal(np.concatenate(splits), whole)
