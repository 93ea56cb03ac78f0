"""Large calls, full queues and long waits, against a real server.

The large calls run at a quarter of their size, with a quarter of each memory bound. `make soak` runs the full size.
"""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.e2e.conftest import LONG_CONTEXT
from tests.e2e.test_disconnects import live, send_without_reading
from tests.support.faulty_server import SLOW_GRAMMAR
from tests.support.server import Server, events, wait_until

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="memory and CPU time are read from /proc")

GREEDY = {"temperature": 0, "ignore_eos": True}
USER = [{"role": "user", "content": "a"}]
STREAMS = {
    "/generate": {"text": "a", "sampling_params": {"max_new_tokens": 2}},
    "/v1/completions": {"prompt": "a", "max_tokens": 2},
    "/v1/chat/completions": {"messages": USER, "max_tokens": 2},
    "/v1/responses": {"input": "a", "max_output_tokens": 2},
    "/v1/messages": {"model": "any", "messages": USER, "max_tokens": 2},
}
# Sessions count as long idle at once, their byte limit is scaled, and a chat template has no time limit.
PATCHED_MAIN = (
    "import sys; from headrace.cli.main import main; from headrace.service.dispatch import sessions;"
    "from headrace.text.chat import jinja; jinja.MAX_RENDER_SECONDS = 1e9;"
    "sessions.limits.MAX_SESSION_BYTES = sessions.limits.MAX_SESSION_BYTES * {quarters} // 4;"
    "sessions.IDLE_SECONDS = 0; sys.exit(main(sys.argv[1:]))"
)
# Rendering takes cubic time in the number of messages if the first one says "slow".
TEMPLATE = """\
{% for turn in messages %}{{ turn.role }}: {{ turn.content }}
{% if messages[0].content == 'slow' %}{% for _ in messages %}{% for _ in messages %}{% endfor %}{% endfor %}{% endif %}
{% endfor %}
"""


@pytest.fixture(scope="module", params=[1, pytest.param(4, marks=pytest.mark.soak)], ids=["quarter", "full"])
def quarters(request):
    return request.param


@pytest.fixture(scope="module")
def large_pool_server(tiny_model, tmp_path_factory, quarters):
    template = tmp_path_factory.mktemp("template") / "template.jinja"
    template.write_text(TEMPLATE)
    flags = ["--json-model-override-args", LONG_CONTEXT, "--max-total-tokens", 32768, "--max-sessions", 3]
    flags += ["--chat-template", template, "--max-request-memory", f"{96 * quarters}Mi"]
    with Server(tiny_model, *flags, program=[sys.executable, "-c", PATCHED_MAIN.format(quarters=quarters)]) as server:
        yield server


@pytest.fixture
def large_pool(large_pool_server):
    yield large_pool_server
    large_pool_server.post("/continue_generation", {})
    large_pool_server.assert_healthy()


def added_mib(server, work):
    """Returns the MiB that `work` adds to the server's peak resident memory."""
    folder = Path(f"/proc/{server.process.pid}")

    def peak():
        return next(int(line.split()[1]) for line in (folder / "status").read_text().splitlines() if "VmHWM" in line)

    (folder / "clear_refs").write_text("5")
    before = peak()
    work()
    return (peak() - before) / 1024


@needs_proc
def test_samples_share_their_prompt_in_the_queue_and_in_a_session(large_pool, quarters):
    session, other = (large_pool.post("/open_session", {}).json() for _ in range(2))
    body = {"input_ids": list(range(1000, 9000)), "sampling_params": {"n": 1024 * quarters, "max_new_tokens": 0}}

    def twice():
        for _ in range(2):
            assert len(large_pool.generate(**body, session_params={"id": session})) == 1024 * quarters

    assert added_mib(large_pool, twice) < 25 * quarters
    assert large_pool.generate(input_ids=[5], session_params={"id": other}, sampling_params={"max_new_tokens": 1})
    assert not [line for line in large_pool.log if "long been idle" in line]
    for name in (session, other):
        large_pool.post("/close_session", {"session_id": name})


@needs_proc
def test_top_logprobs_take_about_the_memory_of_their_reply(large_pool, quarters):
    body = {"messages": USER, "max_tokens": 300 * quarters, "logprobs": True, "top_logprobs": 1024, **GREEDY}
    replies = []
    added = added_mib(large_pool, lambda: replies.append(large_pool.post("/v1/chat/completions", body).content))
    assert replies[0].count(b'"logprob":') == 300 * quarters * 1025
    assert added < 2 * len(replies[0]) / 2**20


def test_one_token_does_not_wait_for_a_call_that_fills_the_batch(large_pool):
    large = {"input_ids": [5], "sampling_params": {"n": 1024, "max_new_tokens": 30_000, **GREEDY}}
    with send_without_reading(large_pool, "/generate", large):
        wait_until(lambda: large_pool.load()["num_running_reqs"] == 64)
        assert len(large_pool.generate(input_ids=[6], sampling_params={"max_new_tokens": 1})["output_ids"]) == 1
        assert live(large_pool) == 1024


def test_a_huge_call_is_aborted_in_slices_and_a_full_budget_refuses_only_large_calls(large_pool, quarters):
    huge = {"input_ids": [[5]] * 4 * quarters, "sampling_params": {"n": 4096, **GREEDY}}
    large_pool.post("/pause_generation", {"mode": "in_place"})
    with send_without_reading(large_pool, "/generate", huge), send_without_reading(large_pool, "/generate", huge):
        wait_until(lambda: large_pool.load()["queues"]["waiting"] == 2 * 4 * quarters * 4096)
        refusal = large_pool.post("/generate", huge)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert "--max-request-memory" in refusal.text
        with large_pool.stream(input_ids=[5]):
            pass
    counts = set()
    wait_until(lambda: counts.add(live(large_pool)) or 0 in counts)
    assert len(counts) > 10  # the server answered again and again during the abort


@needs_proc
def test_rendering_stops_when_its_client_leaves(large_pool):
    def chat(first):
        turns = [{"role": "assistant", "content": "b"}, *USER] * 1500  # turns of one role would be joined
        return {"messages": [{"role": "user", "content": first}, *turns]}

    def cpu_ticks():
        return int(Path(f"/proc/{large_pool.process.pid}/stat").read_text().rpartition(")")[2].split()[11])

    before = cpu_ticks()
    with ExitStack() as stack:
        for _ in range(6):  # as many as the server has threads for such work
            stack.enter_context(send_without_reading(large_pool, "/v1/chat/completions", chat("slow")))
        wait_until(lambda: cpu_ticks() > before + 100)
    assert large_pool.post("/v1/tokenize", chat("quick")).json()["count"] > 3000


def test_abandoned_sessions_are_closed_for_a_new_one(large_pool):
    oldest, *others = [large_pool.post("/open_session", {}).json() for _ in range(4)]
    turn = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}
    assert large_pool.post("/generate", turn | {"session_params": {"id": oldest}}).status_code == 400
    assert all(large_pool.generate(**turn, session_params={"id": name}) for name in others)


def test_a_waiting_stream_sends_comments_in_every_dialect(faulty):
    server, release = faulty
    server.post("/pause_generation", {})
    compiling = {"text": "a", "stream": True, "rid": "late", "sampling_params": {"regex": SLOW_GRAMMAR}}
    with ExitStack() as stack:
        opened = [server.http.stream("POST", path, json=body | {"stream": True}) for path, body in STREAMS.items()]
        streams = [stack.enter_context(each).iter_lines() for each in opened]
        unaccepted = stack.enter_context(server.http.stream("POST", "/generate", json=compiling))
        assert [next(lines) for lines in streams] == [": working"] * len(STREAMS)
        release()
        server.post("/continue_generation", {})
        for lines in streams:
            payloads = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
            assert payloads[-1] == "[DONE]" or json.loads(payloads[-1])["type"].startswith(
                ("response.", "message_stop")
            )
        assert [*events(unaccepted)][-1]["text"] == SLOW_GRAMMAR
    server.assert_healthy()
