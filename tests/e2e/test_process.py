import socket
import subprocess
import sys

from tests.support.server import TIMEOUT, Server, serve_command


def test_a_busy_port_fails_in_one_line_before_the_model_is_read(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = subprocess.run(
            serve_command(tmp_path, "--port", port), capture_output=True, text=True, timeout=TIMEOUT
        )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and f"Cannot listen on 127.0.0.1:{port}" in line


def test_a_keyed_server_with_a_small_pool(tiny_model):
    """One launch serves several checks: an overfull pool, a hidden key, a quiet log and light imports."""
    flags = ["--max-total-tokens", 512, "--api-key", "client-secret"]
    with Server(tiny_model, *flags, key="client-secret", python_flags=["-X", "importtime"]) as server:
        params = {"max_new_tokens": 300, "ignore_eos": True}
        replies = server.generate(input_ids=[[100 + index] * 20 for index in range(4)], sampling_params=params)
        assert [len(reply["output_ids"]) for reply in replies] == [300] * 4
        retractions = sum(reply["meta_info"]["num_retractions"] for reply in replies)
        assert server.metrics()("num_retracted_requests_total") == retractions > 0
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        assert server.post("/v1/chat/completions", chat).status_code == 200
        assert "--api-key '[hidden]'" in server.http.get("/server_info").json()["launch_command"]
        server.assert_healthy()
    imported = {line.split("|")[-1].strip() for line in server.log if line.startswith("import time:")}
    assert "starlette" in imported and not imported & {"torch", "transformers"}
    assert "client-secret" not in "".join(server.log) and "/generate" not in "".join(server.log)


def test_a_script_that_forgets_shutdown_exits_cleanly(tiny_model):
    script = f"""
import sys, headrace
assert "numpy" not in sys.modules
engine = headrace.Engine(model_path={tiny_model!r}, max_total_tokens=4096)
stream = engine.generate("a", {{"max_new_tokens": None, "ignore_eos": True}}, stream=True)
print(len(next(stream)["output_ids"]) > 0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=TIMEOUT)
    assert (result.returncode, result.stdout, result.stderr) == (0, "True\n", "")
