import pytest

from headrace.features.disaggregation.transport import traits_of
from headrace.features.disaggregation.weights import HashedWeights, are_same, may_connect
from tests.features.weight_update.rig import KEY, NEW, OLD, CheckpointStore, Engine


@pytest.fixture
def store(tmp_path):
    return CheckpointStore(tmp_path)


def hashed(engine):
    return HashedWeights(engine.args, engine.model)


def with_another_last_row():
    edited = OLD[KEY].copy()
    edited[-1] = NEW[KEY][-1]
    return {KEY: edited}


def test_an_updated_worker_connects_to_its_old_peers_and_equals_a_fresh_one(store):
    engine = Engine(store)
    updated, old = hashed(engine), hashed(Engine(store, max_total_tokens=512))
    assert updated.id == old.id
    engine.send_tensors({KEY: NEW[KEY]})
    fresh = hashed(Engine(store, OLD | {KEY: NEW[KEY]}))
    assert may_connect(updated.id, old.id) and not are_same(updated.id, old.id)
    assert may_connect(updated.id, fresh.id) and are_same(updated.id, fresh.id)
    assert not may_connect(old.id, fresh.id)


def test_checkpoints_that_differ_in_one_row_do_not_connect(store):
    assert not may_connect(hashed(Engine(store)).id, hashed(Engine(store, OLD | with_another_last_row())).id)


def test_an_update_of_one_row_shows_until_both_have_it(store):
    engines = Engine(store), Engine(store)
    first, second = map(hashed, engines)
    engines[0].send_tensors(with_another_last_row())
    assert not are_same(first.id, second.id)
    engines[1].send_tensors(with_another_last_row())
    assert are_same(first.id, second.id)


@pytest.mark.parametrize(
    ("change", "trait"),
    [
        ({"kv_cache_dtype": "int8"}, "KV layout"),
        ({"dtype": "float32"}, "weight precision"),
        ({"quantization": "int8"}, "weight precision"),
        ({"config": {"rope_theta": 500.0}}, "rope_theta"),
    ],
)
def test_what_changes_kv_changes_a_trait(store, change, trait):
    usual, changed = (traits_of(Engine(store, **flags).model) for flags in ({}, change))
    assert [name for name in usual if usual[name] != changed[name]] == [trait]
