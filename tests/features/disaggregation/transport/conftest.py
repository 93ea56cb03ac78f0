import pytest

from headrace.features.disaggregation.transport import connection
from tests.features.disaggregation.transport.rig import End


@pytest.fixture
def end():
    """Makes `End`s, and closes them afterwards."""
    ends = []

    def make(*args, **options):
        ends.append(End(*args, **options))
        return ends[-1]

    yield make
    for each in ends:
        each.pool.may_go_on.set()
        each.transport.close()


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(connection, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(connection, "MISSED_BEATS", 40)
