import json

import pytest

from headrace.api.http.reply.json_responses import json_pieces
from headrace.service.outputs.json_runs import encoded_runs, extend_runs

IDS = list(range(100_000))


@pytest.mark.parametrize(
    "value",
    [
        IDS,
        [IDS, [], IDS],
        [IDS, [1]],
        {"text": ['é"\n' * 200_000, ""]},
        [{"text": 'a"b', "output_ids": IDS, "meta_info": {"empty": [], "scores": [[-0.5, 7, None]] * 50_000}}] * 2,
        {"rows": [None, *[[[-0.5, 7, "é"]] * 100] * 500]},
        [{"index": index} for index in IDS],
    ],
)
def test_a_large_value_is_written_in_small_pieces(value):
    pieces = list(json_pieces(value))
    assert json.loads(b"".join(pieces)) == value
    assert max(map(len, pieces)) < 300_000


def test_a_list_that_grows_by_one_item_at_a_time_keeps_few_runs():
    runs = []
    for item in range(30_000):
        runs = extend_runs(runs, encoded_runs([[item, None]]))
    assert len(runs) < 10
    assert json.loads(b"".join(json_pieces(runs))) == [[item, None] for item in range(30_000)]
