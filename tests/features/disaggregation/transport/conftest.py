import pytest

from headrace.features.disaggregation.transport import connection
from tests.features.disaggregation.transport.rig import Endpoint


@pytest.fixture
def end():
    """Creates endpoints, and closes them after the test."""
    ends = []

    def make(*args, **options):
        ends.append(Endpoint(*args, **options))
        return ends[-1]

    yield make
    for each in ends:
        each.pool.may_go_on.set()
        each.transport.close()


@pytest.fixture
def fast_heartbeats(monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(connection, "MISSED_HEARTBEATS", 40)
