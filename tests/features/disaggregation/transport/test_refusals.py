"""What a client of real servers is told when they must not pair."""

import pytest

from tests.support.fleet import Fleet


@pytest.mark.parametrize(
    ("prefill", "decode", "cause"),
    [
        ([], ["--kv-cache-dtype", "int8"], "differs in its KV layout"),
        pytest.param(["--admin-api-key", "sesame", "--dp-size", 2], [], "has a key", id="an engine in its own process"),
    ],
)
def test_the_cause_comes_through_the_gateway_streamed_or_not(tiny_model, prefill, decode, cause):
    with Fleet(tiny_model, ["--max-total-tokens", 256], [prefill], [decode]) as fleet:
        with fleet.gateway("http", "--disable-retries") as (http, _):
            for stream in False, True:
                response = http.post("/generate", json={"input_ids": [5, 6], "stream": stream})
                assert response.status_code == 500 and cause in response.text
        fleet.decodes[0].assert_nothing_is_held()
