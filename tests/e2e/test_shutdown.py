"""Signals, and a step that never ends."""

import signal

from tests.e2e.conftest import LONG_CONTEXT
from tests.support.faulty_server import STUCK_PROMPT
from tests.support.server import Server, wait_until

ENDLESS = {"max_new_tokens": 100_000, "ignore_eos": True}
FLAGS = ["--json-model-override-args", LONG_CONTEXT, "--max-total-tokens", 131072, "--max-running-requests", 2]


def signal_until(server, number, words):
    server.process.send_signal(number)
    wait_until(lambda: words in "".join(server.log))


def probes(server):
    return [server.http.get(path).status_code for path in ("/health", "/ready")]


def assert_clean_exit(server):
    assert server.wait() == 0
    assert "Traceback" not in "".join(server.log)


def test_a_signal_drains_even_a_paused_server_and_saves_its_profile(tiny_model, tmp_path):
    with Server(tiny_model, *FLAGS) as server:
        server.post("/start_profile", {"output_dir": str(tmp_path)})
        server.post("/pause_generation", {})
        with (
            server.stream(text="a", sampling_params={"regex": "red green"}) as short,
            server.stream(text="a", sampling_params=ENDLESS),
        ):
            signal_until(server, signal.SIGTERM, "Draining")
            assert [*short][-1]["text"] == "red green"
            assert probes(server) == [200, 503]
            for path in ("/generate", "/pause_generation", "/open_session"):
                refusal = server.post(path, {"text": "a"})
                assert (refusal.status_code, refusal.headers["connection"]) == (503, "close")
        assert_clean_exit(server)
    assert len([*tmp_path.glob("*.trace.json.gz")]) == 1


def test_a_second_signal_gives_every_client_a_final_reply(tiny_model, pool):
    with (
        Server(tiny_model, *FLAGS) as server,
        server.stream(text="a", sampling_params=ENDLESS) as native,
        server.stream("/v1/completions", prompt="a", max_tokens=100_000, ignore_eos=True) as chunks,
    ):
        whole = pool.submit(server.post, "/generate", {"text": "a", "sampling_params": ENDLESS})
        wait_until(lambda: server.load()["num_waiting_reqs"] == 1)
        signal_until(server, signal.SIGINT, "Ctrl-C")
        server.process.send_signal(signal.SIGINT)
        assert [*native][-1]["meta_info"]["finish_reason"]["status_code"] == 503
        assert "shutting down" in [*chunks][-1]["error"]["message"]
        assert (whole.result().status_code, whole.result().json()["type"]) == (503, "503")
        assert_clean_exit(server)


def test_a_client_that_stops_reading_stalls_neither_others_nor_the_exit(tiny_model):
    # With these logprobs, the last frame alone is larger than the socket buffers.
    params = {"max_new_tokens": 300, "ignore_eos": True}
    with (
        Server(tiny_model) as server,
        server.stream(text="a", sampling_params=params, return_logprob=True, top_logprobs_num=1024),
    ):
        server.assert_healthy()
        for words in ("Shutting down", "Aborting"):
            signal_until(server, signal.SIGTERM, words)
        server.process.send_signal(signal.SIGTERM)
        assert_clean_exit(server)


def test_a_second_signal_answers_the_clients_of_a_stuck_step(faulty):
    server, _ = faulty
    with server.stream(input_ids=STUCK_PROMPT) as frames:
        wait_until(lambda: server.load()["num_running_reqs"] == 1)
        signal_until(server, signal.SIGTERM, "Draining")
        server.process.send_signal(signal.SIGTERM)
        assert [*frames][-1]["meta_info"]["finish_reason"]["status_code"] == 503
    assert_clean_exit(server)


def test_a_stuck_step_fails_the_probes_until_it_ends(launch_faulty):
    server, release = launch_faulty("--watchdog-timeout", 0.2)
    with server, server.stream(input_ids=STUCK_PROMPT, sampling_params={"max_new_tokens": 1}) as frames:
        wait_until(lambda: probes(server) == [503, 503])
        assert "step" in server.http.get("/health").text
        release()
        assert len([*frames][-1]["output_ids"]) == 1
        wait_until(lambda: probes(server) == [200, 200])
