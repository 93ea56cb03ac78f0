"""HiSparse in real engines, on a tiny DeepSeek-V3.2 whose keys have the published proportions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import headrace
from headrace.config.flags import parse_launch_args
from headrace.core.errors import LaunchError
from headrace.core.list_kind import ListKind
from headrace.core.messages import AbortReq
from headrace.core.weight_messages import ReleaseMemoryReq, ResumeMemoryReq, UpdateFromDiskReq
from headrace.features.hisparse.launch import check_hisparse
from tests.features.weight_update.rig import Engine
from tests.support.adapters import write_adapter
from tests.support.checkpoints import FAMILIES, TINY_LLAMA, random_weights, write_checkpoint
from tests.support.server import Server

# An eighth of each of DeepSeek-V3.2's keys.
KEYS = {"kv_lora_rank": 64, "qk_rope_head_dim": 8, "head_dim": 8, "index_head_dim": 16, "index_topk": 8}
CONFIG = TINY_LLAMA | FAMILIES["deepseek_v32"] | KEYS | {"vocab_size": 320, "rope_scaling": None}
ON = {"enable_hisparse": True}
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}


def write(folder, seed=0):
    return str(write_checkpoint(folder, CONFIG, random_weights(CONFIG, seed)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write(tmp_path_factory.mktemp("deepseek-v32"))


def prompt(length, seed=0):
    return np.random.default_rng([length, seed]).integers(320, size=length).tolist()


@pytest.fixture
def jobs(monkeypatch):
    """Copies wait here, in place of each starting a thread."""
    jobs = []
    monkeypatch.setattr("headrace.engine.launch.start_in_thread", jobs.append)
    return jobs


def serve(engine, prompts, new, jobs=()):
    """Returns the outputs, and the largest decode batch. Each of the `jobs` takes one step."""
    serials, most = [engine.submit(each, new) for each in prompts], 0

    def ended():
        nonlocal most
        while jobs:
            jobs.pop()()
        most = max(most, engine.snapshot.lists[ListKind.DECODING].requests)
        return not any(stats.requests for stats in engine.snapshot.lists.values())

    engine.run_until(ended)
    return [engine.finish(serial).logprobs for serial in serials], most


def assert_at_rest(engine):
    assert (engine.snapshot.pool.used, engine.snapshot.pools[1].used) == (0, 0)


@pytest.mark.parametrize("settings", [{}, {"device_buffer_size": 8, "top_k": "8"}, {"device_buffer_size": 75.0}])
def test_the_output_is_the_same_bits_on_and_off(model, settings):
    prompts = [prompt(length) for length in (400, 1, 15, 16, 17, 230, 64)]
    off = Engine(None, model_path=model, max_running_requests=1)
    on = Engine(None, model_path=model, chunked_prefill_size=37, hisparse_config=settings, **ON)
    assert serve(on, prompts, 60)[0] == serve(off, prompts, 60)[0]
    assert on.snapshot.totals.hisparse_misses > 0 == off.snapshot.totals.hisparse_misses
    assert_at_rest(on)


def test_a_larger_buffer_misses_less_and_one_that_holds_the_text_never(model):
    misses = []
    for size in (8, 100, 300):
        engine = Engine(None, model_path=model, hisparse_config={"device_buffer_size": size}, **ON)
        engine.logprobs(prompt(200), 100)
        misses.append(engine.snapshot.totals.hisparse_misses)
    assert 99 * 2 * 8 >= misses[0] > misses[1] > misses[2] == 0


def test_a_full_host_pool_retracts_and_changes_no_answer(model, jobs):
    prompts, sizes = [prompt(60, seed) for seed in range(4)], {"model_path": model, "max_total_tokens": 256}
    on = Engine(None, hisparse_config={"host_to_device_ratio": 1.5}, **sizes, **ON)
    assert serve(on, prompts, 150, jobs)[0] == serve(Engine(None, **sizes), prompts, 150)[0]
    assert on.snapshot.totals.retractions > 0
    assert_at_rest(on)


def device_bytes(engine):
    """Returns the allocated device bytes, including the indexer keys for the whole host pool."""
    compiled = engine.model._runner._compiled
    sparse = compiled.storage.sparse
    on_device = sparse.device() if len(compiled.pools) > 1 else sparse.latent()
    return on_device.nbytes + sparse.index().nbytes


def test_the_same_device_memory_decodes_four_times_as_many_long_requests(model, jobs):
    prompts, new = [prompt(896, seed) for seed in range(34)], 128
    sizes = {"model_path": model, "max_running_requests": 40, "chunked_prefill_size": 1024}
    off = Engine(None, max_total_tokens=8 * 1024, **sizes)
    on = Engine(None, max_total_tokens=1440, hisparse_config={"host_to_device_ratio": 23.5}, **sizes, **ON)
    assert device_bytes(on) <= device_bytes(off)
    (found, peak_on), (expected, peak_off) = (serve(each, prompts, new, jobs) for each in (on, off))
    assert peak_on >= 4 * peak_off == 4 * 8
    assert found == expected


def test_the_same_max_total_tokens_decodes_four_times_as_many_by_default(model, jobs):
    prompts = [prompt(480, seed) for seed in range(16)]
    sizes = {"model_path": model, "max_total_tokens": 1056, "max_running_requests": 32, "chunked_prefill_size": 512}
    peak_on, peak_off = (serve(Engine(None, **sizes, **flags), prompts, 48, jobs)[1] for flags in (ON, {}))
    assert peak_on >= 4 * peak_off == 8


def test_a_prompt_reaches_the_host_pool_only_by_its_copy(model, jobs):
    engine = Engine(None, model_path=model, **ON)
    host, device = engine.model.pools
    aborted = engine.submit(prompt(100))
    engine.run_until(lambda: jobs)
    engine.loop.handle(AbortReq(f"r{aborted}"))
    jobs.pop()()
    assert_at_rest(engine)
    serial, pages = engine.submit(prompt(100)), range(7)
    engine.run_until(lambda: jobs)
    assert device.read(pages, 100).any() and not host.read(pages, 100).any()
    jobs.pop()()
    assert np.array_equal(host.read(pages, 100), device.read(pages, 100))
    assert engine.finish(serial).logprobs == Engine(None, model_path=model).logprobs(prompt(100))


def test_hisparse_outlasts_a_sleep_and_a_weight_update(model, tmp_path):
    engine, new = Engine(None, model_path=model, **ON), write(tmp_path, seed=1)
    engine.logprobs()
    for call in (ReleaseMemoryReq, ResumeMemoryReq):
        engine.call(call, ("kv_cache", "weights"))
    engine.call(UpdateFromDiskReq, new)
    assert engine.logprobs() == Engine(None, model_path=new).logprobs()


def test_adapters_sessions_and_the_longest_request_answer_as_without_it(model, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", model, ["q_a_proj", "wk"])
    sizes, found = {"model_path": model, "skip_tokenizer_init": True, "max_total_tokens": 208}, []
    for flags in (ON, {}):
        with headrace.Engine(lora_paths=[f"tuned={adapter}"], **sizes, **flags) as engine:
            session = {"id": engine.open_session(1000)}
            calls = [
                {"input_ids": prompt(200)},
                {"input_ids": prompt(200), "lora_path": "tuned"},
                *[{"input_ids": prompt(70), "session_params": session}] * 2,
            ]
            replies = [engine.generate(sampling_params=GREEDY, return_logprob=True, **call) for call in calls]
            found.append([reply["meta_info"]["output_token_logprobs"] for reply in replies])
            with pytest.raises(Exception, match="208"):
                engine.generate(input_ids=prompt(209), sampling_params=GREEDY)
    assert found[0] == found[1] and found[0][0] != found[0][1]


def test_a_server_with_replicas_reports_its_misses_its_pools_and_the_list(model):
    flags = ["--enable-hisparse", "--hisparse-config", '{"host_to_device_ratio": 3}', "--max-total-tokens", 256]
    with Server(model, "--skip-tokenizer-init", "--threads", 2, "--dp-size", 2, *flags) as server:
        with ThreadPoolExecutor(6) as clients:
            list(
                clients.map(lambda seed: server.generate(input_ids=prompt(200, seed), sampling_params=GREEDY), range(6))
            )
        read, overview = server.metrics(), server.http.get("/requests").json()
    assert read("hisparse_misses_total", dp_rank="0") > 0
    assert [read(f"hisparse_{pool}_token_usage", dp_rank="0") for pool in ("host", "device")] == [0, 0]
    assert (overview["kv"]["free"], overview["device_kv"]["free"]) == (2 * 768, 2 * 256)
    assert "hisparse_staging" in [each["name"] for each in overview["lists"]]


@pytest.mark.parametrize("is_on", [True, False])
def test_sglangs_tuning_is_accepted_and_settings_without_the_switch_get_a_warning(model, is_on, caplog):
    flags = {"hisparse_config": {"swap_in_block_size": 960}, "dsa_decode_backend": "flashmla_sparse"}
    check_hisparse(parse_launch_args({"model_path": model, "device": "cpu", "enable_hisparse": is_on} | flags))
    assert "--dsa-decode-backend" in caplog.text
    assert ("no effect without --enable-hisparse" in caplog.text) != is_on


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"tp_size": 2}, "cannot be combined with --tp-size"),
        ({"disaggregation_mode": "decode"}, "cannot be combined with --disaggregation-mode"),
        ({"speculative_algorithm": "NGRAM"}, "cannot be combined with --speculative-algorithm"),
        ({"enable_hierarchical_cache": True}, "cannot be combined with --enable-hierarchical-cache"),
        ({"device": "cuda"}, "cuda"),
        ({"is_embedding": True}, "embedding model"),
        ({"json_model_override_args": {"architectures": ["DeepseekV3ForCausalLM"]}}, "V3ForCausalLM: .* an indexer"),
        ({"hisparse_config": {"top_k": 2048}}, "top_k is 2048, but the model's index_topk is 8"),
        ({"hisparse_config": {"device_buffer_size": 7}}, "device_buffer_size 7 is less than"),
        ({"hisparse_config": {"host_to_device_ratio": 0.5}}, "host_to_device_ratio"),
        ({"hisparse_config": {"buffer": 16}}, "unknown field `buffer`"),
        ({"max_total_tokens": 4096, "host_memory": 8 << 20}, "--max-total-tokens 4096 is too many"),
    ],
)
def test_what_cannot_work_is_refused_by_name(model, flags, named):
    with pytest.raises(LaunchError, match=named):
        headrace.Engine(model_path=model, skip_tokenizer_init=True, **ON, **flags)
