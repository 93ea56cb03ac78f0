import hashlib
import io
import json
import time
from pathlib import Path
from zipfile import ZipFile

from google.protobuf.json_format import MessageToDict
from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from tokenizers import Tokenizer

import headrace
from tests.api.grpc.worker import Worker, endless, ends_with
from tests.support.checkpoints import write_tiny_llama
from tests.support.server import wait_until


def archive(worker):
    chunks = list(worker.stub.GetTokenizer(common.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert [chunk.sha256 for chunk in chunks] == [""] * (len(chunks) - 1) + [hashlib.sha256(data).hexdigest()]
    assert max(len(chunk.data) for chunk in chunks) == min(len(data), 64 << 10)
    return ZipFile(io.BytesIO(data))


def test_model_info_is_the_checkpoints(worker, tiny_model):
    assert worker.stub.GetModelInfo(pb.GetModelInfoRequest()) == pb.GetModelInfoResponse(
        model_path=tiny_model,
        tokenizer_path=tiny_model,
        served_model_name="org/tiny",
        is_generation=True,
        weight_version="v7",
        model_type="llama",
        architectures=["LlamaForCausalLM"],
        max_context_length=131072,
        max_req_input_len=131071,
        vocab_size=49152,
        bos_token_id=1,
        eos_token_ids=[2],
        pad_token_id=2,
    )


def test_another_checkpoint_and_template_give_other_facts(tmp_path):
    model = write_tiny_llama(tmp_path / "model", bos_token_id=None, pad_token_id=0, eos_token_id=[2, 7])
    (model / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "do_sample": true}')
    (model / "chat_template.jinja").write_text("{{ messages }} from the checkpoint")
    template = tmp_path / "mine.txt"
    template.write_text("{{ messages }} from the flag", encoding="utf-8-sig")
    preferred = {"top_k": 5, "max_new_tokens": 3}
    with Worker(model, "--preferred-sampling-params", json.dumps(preferred), "--chat-template", template) as worker:
        info = worker.stub.GetModelInfo(pb.GetModelInfoRequest())
        assert (info.bos_token_id, info.pad_token_id, info.eos_token_ids) == (-1, 0, [2, 7])
        assert json.loads(info.default_sampling_params_json) == {"temperature": 0.6, "top_k": 5}
        assert json.loads(info.preferred_sampling_params) == preferred
        assert archive(worker).read("chat_template.jinja") == b"{{ messages }} from the flag"


def test_server_info_agrees_with_http_and_follows_the_engine(worker):
    call = worker.stub.Generate(endless(stream=True))
    next(call)
    worker.post("/pause_generation", {"mode": "in_place"})
    info, over_http = worker.stub.GetServerInfo(pb.GetServerInfoRequest()), worker.http.get("/server_info").json()
    worker.post("/continue_generation", {})
    call.cancel()
    args, scheduler = MessageToDict(info.server_args), MessageToDict(info.scheduler_info)
    assert args["grpc_port"] == int(worker.address.rpartition(":")[2]) and "internal_states" not in args | scheduler
    assert args.pop("constrained_decoding_start") == "first_token"
    assert (args | scheduler).items() <= over_http.items()
    assert info.max_total_num_tokens == scheduler["max_total_num_tokens"] == 131072
    assert (info.active_requests, info.is_paused) == (1, True)
    assert (info.server_type, info.sglang_version) == ("grpc", headrace.__version__)
    started = info.start_time.ToMicroseconds() / 1e6
    assert started < info.last_receive_timestamp <= started + info.uptime_seconds + 1e-3 <= time.time() + 1e-3


def test_loads_agree_with_http(worker):
    running = worker.stub.Generate(endless(stream=True))
    next(running)
    worker.post("/pause_generation", {"mode": "in_place"})
    waiting = worker.stub.Generate(endless())
    wait_until(lambda: worker.running() == 2)
    response, over_http = worker.stub.GetLoads(pb.GetLoadsRequest()), worker.load()
    worker.post("/continue_generation", {})
    running.cancel(), waiting.cancel()
    (load,) = response.loads
    assert (response.dp_rank_count, load.num_running_reqs, load.queues.waiting, load.num_total_reqs) == (1, 1, 1, 2)
    for name in ("num_used_tokens", "token_usage", "max_running_requests", "num_waiting_uncached_tokens"):
        assert getattr(load, name) == over_http[name] > 0
    assert load.memory.kv_cache_gb == over_http["memory"]["kv_cache_gb"]
    assert response.aggregate.avg_token_usage == load.token_usage


def test_loads_have_only_the_sections_asked_for(worker):
    (load,) = worker.stub.GetLoads(pb.GetLoadsRequest(include=["queues"], dp_rank=0)).loads
    assert load.HasField("queues") and not load.HasField("memory")
    with ends_with(StatusCode.INVALID_ARGUMENT, "`include`"):
        worker.stub.GetLoads(pb.GetLoadsRequest(include=["weather"]))
    with ends_with(StatusCode.INVALID_ARGUMENT, "`dp_rank`"):
        worker.stub.GetLoads(pb.GetLoadsRequest(dp_rank=1))


def test_the_tokenizer_comes_without_the_weights(worker, tiny_model):
    files = archive(worker)
    assert set(files.namelist()) == {path.name for path in Path(tiny_model).glob("*.json")}
    assert files.read("tokenizer.json") == Path(tiny_model, "tokenizer.json").read_bytes()


def test_a_gguf_files_tokenizer_comes_as_the_usual_files():
    with Worker(Path(__file__).parents[2] / "models/gguf/written/qwen2.gguf", "--max-total-tokens", 64) as worker:
        files = archive(worker)
        expected = worker.post("/tokenize", {"prompt": "Hello there"}).json()["tokens"]
    assert Tokenizer.from_buffer(files.read("tokenizer.json")).encode("Hello there").ids == expected
    assert "tokenizer_config.json" in files.namelist()
