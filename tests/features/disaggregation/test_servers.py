"""A prefill worker and two decode workers, each a real server, called as a gateway would call them."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from headrace.features.disaggregation.prefill import NO_DECODE_REQUEST, NO_PREFILL_REQUEST
from tests.support.adapters import write_adapter
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint
from tests.support.fleet import Fleet
from tests.support.server import wait_until

CONFIG = TINY_LLAMA | {"vocab_size": 600}
FLAGS = ["--skip-tokenizer-init", "--enable-lora", "--max-total-tokens", 1024, "--threads", 1]
BODY = {
    "input_ids": list(range(5, 45)),
    "sampling_params": {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True},
    "return_logprob": True,
}


class Workers:
    def __init__(self, fleet, pool):
        self.prefill, self.decode, self.doomed_decode = (member.server for member in fleet.members)
        self._port, self._pool, self._rooms = fleet.prefills[0].bootstrap_port, pool, count()

    def body(self, **fields):
        peer = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self._port, "bootstrap_room": next(self._rooms)}
        return BODY | peer | fields

    def send(self, server, body):
        return self._pool.submit(server.post, "/generate", body)

    def split(self, **fields):
        body = self.body(**fields)
        return [pending.result() for pending in [self.send(self.prefill, body), self.send(self.decode, body)]]

    def answer(self, **fields):
        _, reply = self.split(**fields)
        assert reply.status_code == 200, reply.text
        return logprobs(reply.json())

    def decodes_own_answer(self, **fields):
        return logprobs(
            self.decode.generate(**self.body(bootstrap_host="2.2.2.2", **fields))
        )  # SGLang's fake bootstrap host, which means no peer


def logprobs(reply):
    return reply["meta_info"]["output_token_logprobs"]


def succeed(server, path, **body):
    response = server.post(path, body)
    assert response.status_code == 200, response.text


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), CONFIG, random_weights(CONFIG))


@pytest.fixture(scope="module")
def workers(model):
    with ThreadPoolExecutor(8) as pool, Fleet(model, FLAGS, [[]], [[], []]) as fleet:
        yield Workers(fleet, pool)


def test_different_adapters_under_one_name_are_refused(workers, model, tmp_path):
    for name, seeds in ("same", (0, 0)), ("different", (1, 2)):
        for index, (server, seed) in enumerate(zip([workers.prefill, workers.decode], seeds, strict=True)):
            path = write_adapter(tmp_path / f"{name}{index}", model, seed=seed)
            succeed(server, "/load_lora_adapter", lora_name=name, lora_path=path)
    for reply in workers.split(lora_path="different"):
        assert reply.status_code == 400 and "adapter weights" in reply.text
    assert workers.answer(lora_path="same") == workers.decodes_own_answer(lora_path="same") != workers.answer()


def test_kv_of_other_weights_under_one_version_is_not_used(workers, model, tmp_path):
    def computed():
        return workers.decode.metrics()("realtime_tokens_total", mode="prefill_compute")

    other = write_checkpoint(tmp_path, CONFIG, random_weights(CONFIG, seed=1))
    old = workers.answer()
    succeed(workers.prefill, "/update_weights_from_disk", model_path=str(other))
    assert workers.answer() == old
    wait_until(lambda: "other weights under the same weight version" in "".join(workers.decode.log))
    succeed(workers.decode, "/update_weights_from_disk", model_path=str(other))
    new, before = workers.decodes_own_answer(), computed()
    assert workers.answer() == new != old and computed() == before


def test_a_prefill_request_ends_when_its_decode_worker_dies(workers):
    prefill, decode = workers.prefill, workers.doomed_decode
    succeed(decode, "/pause_generation", mode="in_place")
    body = workers.body()
    pending, _ = workers.send(prefill, body), workers.send(decode, body)
    wait_until(lambda: decode.load()["queues"]["waiting"])  # it moves there once the requests have paired
    decode.process.kill()
    assert pending.result().status_code >= 500 and NO_DECODE_REQUEST.message not in pending.result().text
    wait_until(lambda: not any(prefill.load()["queues"].values()))
    assert workers.answer()


def test_unpaired_requests_end_and_let_a_drain_end_while_a_slow_pair_waits(workers):
    """One test, so that the pairing timeout is waited for once. It must be last, as it stops the prefill worker."""
    prefill, decode = workers.prefill, workers.decode
    succeed(decode, "/pause_generation", mode="in_place")
    slow = workers.body(stream=True)
    slow_requests = [workers.send(server, slow) for server in (prefill, decode)]
    wait_until(lambda: all(any(server.load()["queues"].values()) for server in (prefill, decode)))
    unpaired, without_prefill = workers.body(), workers.body()
    assert decode.post("/generate", unpaired | {"input_ids": "unparsable"}).status_code == 400
    assert prefill.post("/generate", without_prefill | {"input_ids": "unparsable"}).status_code == 400
    unpaired_decode, unpaired_prefill = workers.send(decode, without_prefill), workers.send(prefill, unpaired)
    wait_until(lambda: sum(prefill.load()["queues"].values()) == 2)
    prefill.process.terminate()
    for pending, reason in (unpaired_prefill, NO_DECODE_REQUEST), (unpaired_decode, NO_PREFILL_REQUEST):
        assert pending.result().status_code == 500 and reason.message in pending.result().text
    succeed(decode, "/continue_generation")
    for text in (pending.result().text for pending in slow_requests):
        assert text.startswith(":") and "error" not in text and text.endswith("data: [DONE]\n\n")  # comments came first
    assert prefill.wait() == 0
