"""The SMG gateway in front of two workers, with cache-aware routing.

The default run connects them over gRPC, which also carries KV events. `make test-clients` adds HTTP.
"""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import pytest

from tests.api.grpc.worker import Worker
from tests.support.gateway import gateway
from tests.support.server import events, wait_until


class Fleet:
    def __init__(self, protocol, workers, http, metrics_url):
        self.protocol, self.workers, self.http, self.metrics_url = protocol, workers, http, metrics_url

    def chat(self, content, **fields):
        response = self.http.post("/v1/chat/completions", json=chat_body(content, **fields))
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, content, **fields):
        """Return the text and the finish reason."""
        with self.http.stream(
            "POST", "/v1/chat/completions", json=chat_body(content, stream=True, **fields)
        ) as response:
            assert response.status_code == 200, response.read()
            choices = [choice for frame in events(response) for choice in frame["choices"]]
        return "".join(choice["delta"].get("content") or "" for choice in choices), choices[-1]["finish_reason"]

    def served(self):
        return [worker.load()["total_received_reqs"] for worker in self.workers]

    def gateway_metric(self, name, label=""):
        lines = self.http.get(self.metrics_url).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{") and label in line)


def chat_body(content, **fields):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 12} | fields


@pytest.fixture(scope="module", params=[pytest.param("http", marks=pytest.mark.clients), "grpc"])
def fleet(request, smollm):
    flags = ["--served-model-name", "smol", "--max-total-tokens", 4096, "--threads", 1]
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(smollm, *flags)) for _ in range(2)]
        urls = [worker.url if request.param == "http" else f"grpc://{worker.address}" for worker in workers]
        routed = gateway(len(urls), "--policy", "cache_aware", "--worker-urls", *urls)
        yield Fleet(request.param, workers, *stack.enter_context(routed))


def test_chat_whole_and_streamed_equals_the_workers_own(fleet):
    question = "What is the capital of France?"
    direct = fleet.workers[0].post("/v1/chat/completions", chat_body(question, logprobs=True, top_logprobs=2)).json()
    reply = fleet.chat(question, logprobs=True, top_logprobs=2)
    (choice,), (expected,) = reply["choices"], direct["choices"]
    assert "Paris" in choice["message"]["content"] == expected["message"]["content"]
    assert fleet.stream(question) == (expected["message"]["content"], expected["finish_reason"])
    for count in ("prompt_tokens", "completion_tokens"):
        assert reply["usage"][count] == direct["usage"][count]
    first, expected_first = choice["logprobs"]["content"][0], expected["logprobs"]["content"][0]
    assert first["logprob"] == pytest.approx(expected_first["logprob"]) and len(first["top_logprobs"]) == 2


def test_samples_schemas_stops_and_errors_pass_through(fleet):
    assert [choice["index"] for choice in fleet.chat("Hi", n=2, temperature=1, max_tokens=2)["choices"]] == [0, 1]
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema | {"additionalProperties": False}}}
    content = fleet.chat("Is it ok?", response_format=shape, max_tokens=40)["choices"][0]["message"]["content"]
    assert json.loads(content)["ok"] in (True, False)
    assert fleet.stream("Hi", regex="red green blue", stop=["een blu"]) == ("red gr", "stop")
    refused = fleet.http.post("/v1/chat/completions", json=chat_body("word " * 5000))
    assert refused.status_code == 400 and "maximum context length is 4096 tokens" in refused.text


def test_a_repeated_prefix_sticks_to_one_worker(fleet):
    def ask(topic, question):
        before = fleet.served()
        messages = [{"role": "system", "content": f"{topic} " * 96}, {"role": "user", "content": f"{question}?"}]
        usage = fleet.chat(messages, max_tokens=1)["usage"]
        (worker,) = [index for index, count in enumerate(fleet.served()) if count > before[index]]
        return worker, (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    def stored():
        return fleet.gateway_metric("smg_kv_event_blocks_total", 'op="stored"')

    homes = {}
    for topic in ("red", "green", "blue"):
        before = stored()
        homes[topic], _ = ask(topic, "Why")
        wait_until(lambda before=before: fleet.protocol == "http" or stored() >= before + 6)
    for question in ("How", "When", "Who", "Where"):
        for topic, home in homes.items():
            worker, cached = ask(topic, question)
            assert worker == home and cached >= 96


def test_the_gateway_learns_of_a_prefix_that_it_did_not_route(fleet):
    if fleet.protocol == "http":
        pytest.skip("KV events travel over gRPC")
    for worker, topic in zip(fleet.workers * 2, ("north", "south", "east", "west"), strict=True):
        messages = [{"role": "system", "content": f"{topic} " * 96}, {"role": "user", "content": "Why?"}]
        before = fleet.gateway_metric("smg_kv_event_blocks_total", 'op="stored"')
        worker.post("/v1/chat/completions", chat_body(messages, max_tokens=1))
        wait_until(lambda n=before + 6: fleet.gateway_metric("smg_kv_event_blocks_total", 'op="stored"') >= n)
        assert fleet.chat(messages, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"] >= 96


def test_no_request_fails_while_a_worker_stops(fleet):
    """This test comes last, because it leaves the fleet one worker short."""
    done = Event()
    answers = []

    def keep_asking(number):
        content = f"{number}: count from {number} to 100."
        while not done.is_set():
            if number % 2:
                answers.append((number, *fleet.stream(content, ignore_eos=True, max_tokens=4 + number)))
            else:
                (choice,) = fleet.chat(content, ignore_eos=True, max_tokens=4 + number)["choices"]
                answers.append((number, choice["message"]["content"], choice["finish_reason"]))

    def wait_for_answers():
        enough = len(answers) + 6
        wait_until(lambda: len(answers) >= enough or any(client.done() for client in clients))

    served = fleet.served()
    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(keep_asking, number) for number in range(6)]
        try:
            wait_for_answers()
            leaving = fleet.workers[max((0, 1), key=lambda index: fleet.served()[index] - served[index])]
            # This stream keeps the worker draining while the gateway sends it more requests.
            with leaving.stream(text="a", sampling_params={"max_new_tokens": None, "ignore_eos": True}) as frames:
                next(frames)
                leaving.process.send_signal(signal.SIGTERM)
                wait_for_answers()
                wait_for_answers()
            assert leaving.wait() == 0
            wait_for_answers()
        finally:
            done.set()
    assert [client.exception() for client in clients] == [None] * 6
    # Each client got one and the same whole answer, from whichever worker.
    assert len(set(answers)) == 6 and {reason for _, _, reason in answers} == {"length"}
    for worker in fleet.workers:
        assert "Traceback" not in "".join(worker.log)
