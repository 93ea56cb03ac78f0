"""What every backend's `KvStore` must do."""

import numpy as np

from headrace.backends.ops import HeadShape
from tests.backends.cpu.rig import Shape, logprobs, page_tables, prompt, toy_model

SHAPE = Shape(HeadShape(4, 2, 16), dtype=np.float16)
LENGTH = 21  # ends between the two slots of a pair
HERE, THERE = page_tables(1), page_tables(2)


def _pages(tables):
    return tables[0, 0, :2].tolist()


def _run(compiled, tables, tokens, start=0):
    return logprobs(compiled, [(0, start, tokens)], tables, read=[len(tokens) - 1])


def a_prompt_continues_in_another_pool(backend, int8):
    source, target = (toy_model(backend, SHAPE, int8) for _ in range(2))
    _run(source, HERE, prompt(LENGTH))
    data = source.pools[0].read(_pages(HERE), LENGTH)
    assert data.shape == (2, SHAPE.heads.kv, target.pools[0].layout.head_bytes)
    target.pools[0].write(_pages(THERE), data)
    assert np.array_equal(_run(target, THERE, [7], LENGTH), _run(source, HERE, [7], LENGTH))


def read_pages_hold_no_stale_data(backend, int8):
    compiled = toy_model(backend, SHAPE, int8)
    _run(compiled, HERE, prompt(LENGTH))
    clean = compiled.pools[0].read(_pages(HERE), LENGTH)
    _run(compiled, HERE, prompt(32 - LENGTH, seed=1), LENGTH)
    assert np.array_equal(compiled.pools[0].read(_pages(HERE), LENGTH), clean)
    assert not np.array_equal(compiled.pools[0].read(_pages(HERE), LENGTH + 1), clean)


def written_bytes_cannot_affect_a_pages_next_owner(backend, int8):
    compiled = toy_model(backend, SHAPE, int8)
    expected = _run(compiled, HERE, prompt(LENGTH))
    shape = compiled.pools[0].read(_pages(HERE), LENGTH).shape
    for data in np.full(shape, 255, np.uint8), np.random.default_rng(0).integers(0, 256, shape, np.uint8):
        compiled.pools[0].write(_pages(HERE), data)
        assert np.array_equal(_run(compiled, HERE, prompt(LENGTH)), expected)


CHECKS = [
    a_prompt_continues_in_another_pool,
    read_pages_hold_no_stale_data,
    written_bytes_cannot_affect_a_pages_next_owner,
]
