from dataclasses import replace

import pytest

from benchmarks.ceilings import Probe, Shape, ceiling
from benchmarks.compare import LONG_WORKLOADS, contenders, shrunk
from benchmarks.record import Cell, Record, Turn, rate_table
from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.workloads import WORKLOADS, Workload

SMOLLM_135M = Shape(49152, 576, 1536, 30, 9, 3)
PROBE = Probe(read_gb_s=34, fp32_gflop_s=199)


def cell(*rounds):
    engines = ["Headrace", "one", "other"]
    turns = [Turn("", PROBE, 120, dict(zip(engines, rates, strict=False))) for rates in rounds]
    return Cell(16, "solo", WORKLOADS["solo"], engines, turns)


def test_ceilings():
    workloads = [*WORKLOADS.values(), LONG_WORKLOADS["long-decode"]]
    assert [ceiling(SMOLLM_135M, work, PROBE) for work in workloads] == pytest.approx([126, 474, 703, 285, 75], abs=1)


def test_the_ratio_is_of_medians_and_to_the_better_peer():
    row = rate_table([cell((90, 60, 20), (10, 500), (100, 50))])[-1]
    assert row == "| 16 | `solo` | 90.0 | 60.0 | 20.0* | 1.50x | 120 | 75% |"


def test_engines_take_turns_to_go_first_and_only_a_beaten_peer_is_skipped():
    assert contenders(cell((1, 60, 20)), skip_beaten=False) == ["one", "other", "Headrace"]
    assert contenders(cell((1, 60, 20)), skip_beaten=True) == ["one", "Headrace"]


def test_shrinking_keeps_the_requests_and_clients():
    expected = Workload(requests=32, clients=16, common_prefix=256, own_prompt=8, output=12)
    assert shrunk(WORKLOADS["agents"], 4) == expected
    assert shrunk(WORKLOADS["prefill"], 4).output == 1


def test_a_record_resumes_only_the_same_work_on_the_same_machine(tmp_path):
    path, record = tmp_path / "record.json", Record("model", "machine")
    done = record.cell(cell((3, 2, 1)), resume=False)
    record.save(path)
    other = cell()
    other.workload = replace(other.workload, output=5)
    for wanted, resume, turns in [(cell(), True, done.turns), (cell(), False, []), (other, True, [])]:
        assert Record.open(path, "model", "machine").cell(wanted, resume).turns == turns
    with pytest.raises(BenchmarkError, match="is of model on machine"):
        Record.open(path, "model", "another")
