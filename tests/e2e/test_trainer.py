"""A server as an RL trainer launches it: token ids only, with versions that change under running requests."""

import socket
from pathlib import Path

import pytest
from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.api.grpc.worker import LONG_CONTEXT_FLAGS, Worker, ends_with
from tests.support.checkpoints import write_tiny_llama
from tests.support.server import wait_until

PROMPT = [1, 49151, 0, 2, 127, 198]  # special tokens, and bytes that make no text
GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
ENDLESS = GREEDY | {"max_new_tokens": None}
IDS = {"input_ids": PROMPT}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The tiny model, with tokenizer files that nothing could read."""
    folder = write_tiny_llama(tmp_path_factory.mktemp("ids-only"))
    for path in folder.glob("*token*"):
        path.write_text("{")
    return folder


@pytest.fixture(scope="module")
def shared_worker(model):
    flags = ["--skip-tokenizer-init", "--enable-prefill-weight-versions", "--reasoning-parser", "qwen3"]
    with Worker(model, *LONG_CONTEXT_FLAGS, *flags) as worker:
        yield worker


@pytest.fixture
def worker(shared_worker):
    yield shared_worker
    shared_worker.assert_healthy()


def test_ids_come_out_as_from_a_server_with_a_tokenizer(worker, server):
    expected = server.generate(**IDS, sampling_params=GREEDY)["output_ids"]
    reply = worker.generate(**IDS, sampling_params=GREEDY, return_prompt_token_ids=True)
    assert (reply["prompt_token_ids"], reply["output_ids"]) == (PROMPT, expected) and "text" not in reply
    with worker.stream(**IDS, sampling_params=GREEDY) as frames:
        assert [*frames][-1]["output_ids"] == expected
    assert worker.complete(PROMPT).output_ids == expected
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": 2}
    (choice,) = worker.post("/v1/completions", body).json()["choices"]
    assert (choice["text"], choice["token_ids"]) == ("", expected)
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in expected]
    ended = worker.generate(**IDS, sampling_params={"logit_bias": {"2": 1000}})
    assert ended["output_ids"] == [2] and ended["meta_info"]["finish_reason"] == {"type": "stop", "matched": 2}


def test_whatever_needs_text_names_the_flag(worker):
    sampling = [{"stop": "a"}, {"stop_regex": "a"}, {"regex": "a"}, {"custom_params": {"thinking_budget": 3}}]
    for path, body in [
        ("/generate", {"text": "Hi"}),
        ("/generate", IDS | {"return_text_in_logprobs": True}),
        ("/generate", IDS | {"require_reasoning": True}),
        *(("/generate", IDS | {"sampling_params": params}) for params in sampling),
        ("/v1/completions", {"prompt": PROMPT, "echo": True}),
        ("/v1/chat/completions", IDS),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": HI, "max_tokens": 1}),
        ("/v1/messages/count_tokens", {"messages": HI}),
        ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [5]}),
        ("/tokenize", {"prompt": "Hi"}),
        ("/detokenize", {"tokens": [5]}),
    ]:
        response = worker.post(path, body)
        assert response.status_code == 400 and "--skip-tokenizer-init" in response.text, (path, body)
    with ends_with(StatusCode.INVALID_ARGUMENT, "--skip-tokenizer-init"):
        next(worker.stub.GetTokenizer(common.GetTokenizerRequest()))


def test_spans_follow_a_label_an_update_a_retraction_and_an_abort(worker, model):
    def relabel(version, **fields):
        assert worker.post("/update_weight_version", {"new_version": version} | fields).is_success

    def read_until(version):
        next(frame for frame in frames if frame["meta_info"]["weight_version"] == version)

    relabel("a")
    with worker.stream(**IDS, sampling_params=ENDLESS) as frames:
        read_until("a")
        relabel("b", abort_all_requests=False)
        read_until("b")
        worker.post("/pause_generation", {"mode": "retract"})
        tensors = Path(model, "model.safetensors").read_bytes()
        assert worker.http.post("/update_weights_from_tensor?weight_version=c", content=tensors).is_success
        worker.post("/continue_generation", {})
        read_until("c")
        relabel("d")
        meta = [*frames][-1]["meta_info"]
    spans = meta["weight_versions"]
    assert [span["version"] for span in spans] == ["a", "b", "c"] and meta["weight_version"] == "c"
    assert [0, *(span["end"] for span in spans)] == [*(span["start"] for span in spans), meta["completion_tokens"]]
    assert meta["prefill_weight_versions"] == [{"version": "c", "start": 0, "end": len(PROMPT)}]
    assert (meta["finish_reason"]["type"], meta["num_retractions"]) == ("abort", 1)
    assert worker.stub.GetModelInfo(pb.GetModelInfoRequest()).weight_version == "d"
    assert worker.stub.GetServerInfo(pb.GetServerInfoRequest()).server_args["weight_version"] == "d"
    scored = worker.post("/v1/score", {"query": [5], "items": [[6]], "label_token_ids": [7]}).json()
    assert scored["metadata"]["weight_version"] == "d"


def test_only_an_update_that_succeeds_aborts(worker, model, tmp_path):
    update = {"weight_version": "new", "abort_all_requests": True}
    with worker.stream(**IDS, sampling_params=ENDLESS) as frames:
        version = next(frames)["meta_info"]["weight_version"]
        assert worker.post("/update_weights_from_disk", update | {"model_path": str(tmp_path)}).status_code == 400
        assert worker.running() == 1
        assert worker.post("/update_weights_from_disk", update | {"model_path": str(model)}).is_success
        meta = [*frames][-1]["meta_info"]
    assert meta["weight_versions"] == [{"version": version, "start": 0, "end": meta["completion_tokens"]}]


def test_a_trainer_that_dies_in_an_upload_fails_its_transaction(worker, model):
    def uploads_begun():
        return worker.metrics()("http_requests_total", endpoint="/update_weights_from_tensor")

    tensors = Path(model, "model.safetensors").read_bytes()
    assert worker.post("/begin_weight_update", {}).is_success
    assert worker.http.post("/update_weights_from_tensor", content=tensors).is_success
    before, url = uploads_begun(), worker.http.base_url
    with socket.create_connection((url.host, url.port)) as trainer:
        head = f"POST /update_weights_from_tensor HTTP/1.1\r\nhost: a\r\ncontent-length: {len(tensors)}\r\n\r\n"
        trainer.sendall(head.encode() + tensors[:100_000])
        wait_until(lambda: uploads_begun() > before)
    assert worker.post("/end_weight_update", {"weight_version": "torn"}).json()["success"] is False
    assert worker.http.get("/get_weight_version").json()["weight_version"] != "torn"
