"""grpcurl, which knows the service by reflection alone."""

import json
import subprocess

import pytest

from tests.api.grpc.worker import SCHEDULER, Worker
from tests.support.server import TIMEOUT

pytestmark = pytest.mark.clients


@pytest.fixture(scope="module")
def worker(smollm):
    with Worker(smollm, "--grpc-mode", "--max-total-tokens", 4096, "--api-key", "secret") as worker:
        yield worker


@pytest.fixture
def grpcurl(worker, program, offline_env):
    def run(*words, body=None, key="secret"):
        flags = [*(["-d", json.dumps(body)] if body else []), *(["-H", f"authorization: Bearer {key}"] if key else [])]
        command = [program("grpcurl"), "-plaintext", *flags, worker.address, *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, env=offline_env)
        return done.stdout + done.stderr

    return run


def messages(output):
    return json.loads("[" + output.replace("}\n{", "},{") + "]")


def test_services_are_listed_and_described_without_a_key(grpcurl):
    services = grpcurl("list", key=None).split()
    assert services == ["grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection", SCHEDULER]
    assert "rpc SubscribeKvEvents ( .smg.grpc.common.SubscribeKvEventsRequest )" in grpcurl("describe", key=None)
    assert messages(grpcurl("grpc.health.v1.Health/Check", key=None)) == [{"status": "SERVING"}]
    assert "Code: Unauthenticated" in grpcurl(f"{SCHEDULER}/GetModelInfo", key=None)


def test_model_info_is_smollms(grpcurl, smollm):
    assert messages(grpcurl(f"{SCHEDULER}/GetModelInfo")) == [
        {
            "model_path": smollm,
            "tokenizer_path": smollm,
            "served_model_name": smollm,
            "is_generation": True,
            "weight_version": "default",
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "max_context_length": 8192,
            "max_req_input_len": 4095,
            "vocab_size": 49152,
            "bos_token_id": 1,
            "eos_token_ids": [2],
            "pad_token_id": 2,
        }
    ]


def test_server_info_hides_the_key(grpcurl):
    (info,) = messages(grpcurl(f"{SCHEDULER}/GetServerInfo"))
    assert (info["server_args"]["api_key"], info["server_args"]["grpc_mode"]) == ("[hidden]", True)
    assert (info["scheduler_info"]["max_total_num_tokens"], info["server_type"]) == (4096, "grpc")


def test_a_stream_continues_a_prompt(grpcurl, smollm):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{smollm}/tokenizer.json")
    prompt = {"input_ids": tokenizer.encode("The capital of France is").ids}
    body = {"tokenized": prompt, "sampling_params": {"max_new_tokens": 4}, "stream": True}
    *chunks, last = messages(grpcurl(f"{SCHEDULER}/Generate", body=body))
    assert tokenizer.decode([token for each in chunks for token in each["chunk"]["token_ids"]]).startswith(" Paris")
    assert last["complete"]["finish_reason"] == "length"
