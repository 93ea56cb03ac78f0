import json

import pytest

from headrace.api.http.outgoing import json_pieces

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
