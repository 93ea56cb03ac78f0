import pytest

import headrace

SHORT = {"max_new_tokens": 5, "ignore_eos": True}


@pytest.mark.parametrize("path", ["/health", "/health_generate", "/ready"])
def test_probes_are_empty_200s(server, path):
    response = server.http.get(path)
    assert (response.status_code, response.content) == (200, b"")


def test_info_is_true_under_both_spellings(server, tiny_model):
    model, info = server.http.get("/model_info").json(), server.http.get("/server_info").json()
    assert model == server.http.get("/get_model_info").json()
    assert info.keys() == server.http.get("/get_server_info").json().keys()
    assert (model["model_path"], model["served_model_name"]) == (tiny_model, "org/tiny")
    assert (model["model_type"], model["architectures"]) == ("llama", ["LlamaForCausalLM"])
    assert (info["context_length"], info["max_total_num_tokens"], info["dtype"]) == (4096, 16384, "bfloat16")
    assert (info["version"], f"http://{info['host']}:{info['port']}") == (headrace.__version__, server.url)
    assert info["internal_states"][0]["effective_max_running_requests_per_dp"] == info["max_running_requests"] > 0
    assert server.http.get("/v1/models/org/tiny").json()["root"] == tiny_model


def test_loads_has_the_sections_that_were_asked_for(server):
    (load,) = server.http.get("/v1/loads?include=core,memory&dp_rank=0").json()["loads"]
    assert "queues" not in load and load["memory"]["token_capacity"] == load["max_total_num_tokens"] == 16384
    assert 'sglang_max_total_num_tokens{dp_rank="0"} 16384' in server.http.get("/v1/loads?format=prometheus").text


def test_counters_and_histograms_add_up(server):
    server.generate(input_ids=[5, 6, 7], sampling_params=SHORT)
    before = server.metrics()
    server.generate(input_ids=[5, 6, 7], sampling_params=SHORT | {"n": 2})
    with server.stream(input_ids=[5, 6], sampling_params=SHORT) as frames:
        assert [*frames][-1]["meta_info"]["completion_tokens"] == 5
    after = server.metrics()

    def rise(name, **labels):
        return after(name, **labels) - before(name, **labels)

    labels = {"model_name": "org/tiny", "engine_type": "unified"}
    assert [rise("num_requests_total", is_streaming=value, **labels) for value in ("false", "true")] == [2, 1]
    assert (rise("prompt_tokens_total"), rise("generation_tokens_total")) == (8, 15)
    assert rise("realtime_tokens_total", mode="decode", tp_rank="0") == 15
    assert (rise("time_to_first_token_seconds_count"), rise("inter_token_latency_seconds_count")) == (3, 12)
    assert rise("e2e_request_latency_seconds_bucket", le="+Inf") == rise("queue_time_seconds_count") == 3
    assert rise("http_responses_total", endpoint="/generate", method="POST", status_code="200") == 2


def test_clients_cannot_add_series(server):
    for method, path in (("GET", "/no-such-page"), ("PURGE", "/health"), ("GET", "/v1/models/no-such-model")):
        assert server.http.request(method, path).status_code in (404, 405)
    page = server.http.get("/metrics").text
    assert "no-such" not in page and "PURGE" not in page
    assert server.metrics()("http_requests_total", endpoint="other") >= 1
