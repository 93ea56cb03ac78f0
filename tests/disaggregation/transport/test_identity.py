import pytest

from headrace.disaggregation.transport import identity_of
from tests.updates.rig import KEY, NEW, OLD, Engine, Shelf


@pytest.fixture
def shelf(tmp_path):
    return Shelf(tmp_path)


def test_an_updated_worker_matches_its_old_peers_and_a_fresh_one(shelf):
    engine = Engine(shelf)
    identity, old = identity_of(engine.model), identity_of(Engine(shelf, max_total_tokens=512).model)
    assert identity == old
    engine.send_tensors({KEY: NEW[KEY]})
    fresh = identity_of(Engine(shelf, OLD | {KEY: NEW[KEY]}).model)
    assert identity.launched_weights == old.launched_weights != fresh.launched_weights == identity.present_weights


@pytest.mark.parametrize(
    ("change", "trait"),
    [
        ({"kv_cache_dtype": "int8"}, "KV layout"),
        ({"dtype": "float32"}, "weight precision"),
        ({"config": {"rope_theta": 500.0}}, "rope_theta"),
    ],
)
def test_what_changes_kv_changes_a_trait(shelf, change, trait):
    usual, changed = (identity_of(Engine(shelf, **flags).model).traits for flags in ({}, change))
    assert [name for name in usual if usual[name] != changed[name]] == [trait]
