"""Documents through `Engine`, on tiny models and on the real SmolVLM."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import pytest
from PIL import Image

from headrace import Engine, RequestError
from headrace.core.list_kind import ListKind
from headrace.features.documents.parking import Parking
from headrace.runner.encoder_cache import EncoderCache
from headrace.service.documents.prompt import for_page_group
from tests.features.documents.rendering import rendered
from tests.support import ocr, vision
from tests.support.adapters import adapter_weights, write_adapter
from tests.support.pdfs import write_pdf
from tests.support.server import TIMEOUT, wait_until
from tests.support.vision import noise

PROMPT = "Read <image>."
PAGES = [noise(40, 33, number) for number in range(30)]
ENDLESS = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(tiny_smolvlm):
    flags = {"max_running_requests": 1, "max_queued_requests": 1, "enable_prefill_weight_versions": True}
    with Engine(model_path=str(tiny_smolvlm), max_total_tokens=4096, **flags) as engine:
        yield engine


def read(engine, pages, tokens, sampling=ENDLESS, **fields):
    return engine.generate(PROMPT, sampling, image_data=pages, document={"max_window_tokens": tokens}, **fields)


def parked(engine):
    return engine._service._replicas[0].snapshot.lists[ListKind.PARKED].requests


def test_a_parked_page_groups_images_are_encoded_before_its_turn(engine, monkeypatch):
    work, encoded = EncoderCache.encode, []

    def spy(rows, needed):
        if needed:
            encoded.append((needed[0].token, parked(engine)))
        work(rows, needed)

    monkeypatch.setattr(EncoderCache, "encode", spy)
    engine.flush_cache()
    engine.pause_generation("in_place")
    stream = read(engine, PAGES[:2], 60, stream=True)
    wait_until(lambda: parked(engine))
    engine.continue_generation()
    *_, last = stream
    assert len(set(encoded)) == 2 and all(was_parked for _, was_parked in encoded)
    engine.flush_cache()
    alone = engine.generate(PROMPT, ENDLESS | {"max_new_tokens": 60}, image_data=PAGES[1])
    assert last["output_ids"][60:] == alone["output_ids"]


def test_a_long_document_holds_only_a_few_page_groups_however_slow_its_reader(engine, monkeypatch):
    calls, windows, counts = engine._service._calls, weakref.WeakSet(), []
    begin_sending = calls.begin_sending

    def spy(pending, window):
        windows.add(window)
        counts.append(len(windows) + len(calls.pending) - 1)  # `window` is still pending
        begin_sending(pending, window)

    monkeypatch.setattr(calls, "begin_sending", spy)
    stream = read(engine, PAGES, 2, stream=True)
    wait_until(lambda: calls.is_idle)
    assert len(counts) == 30 and max(counts) <= 3
    parking = engine._service._replicas[0].engine._loop._scheduler.plugins.find(Parking)
    wait_until(lambda: not (windows or parking.num_chains))
    *_, last = stream
    assert len(last["meta_info"]["windows"]) == 30


@pytest.fixture
def gap(engine, monkeypatch):
    """A stream whose first page group has ended, and the event that lets its second be prepared."""
    go_on = threading.Event()

    def late(prompt, images, first_page, marker):
        assert first_page == 1 or go_on.wait(TIMEOUT)
        return for_page_group(prompt, images, first_page, marker)

    monkeypatch.setattr("headrace.service.documents.documents.for_page_group", late)
    stream = read(engine, PAGES[:3], 5, ENDLESS | {"max_new_tokens": 12}, stream=True, rid="gap")
    next(frame for frame in stream if len(frame["output_ids"]) == 5)
    yield stream, go_on
    go_on.set()


def test_the_budget_and_weight_spans_run_on_across_a_gap(engine, gap):
    stream, go_on = gap
    engine.update_weight_version("v2", abort_all_requests=False)
    go_on.set()
    *_, last = stream
    meta = last["meta_info"]
    assert [tuple(span.values()) for span in meta["weight_versions"]] == [("default", 0, 5), ("v2", 5, 12)]
    prompt = meta["prefill_weight_versions"]
    assert (prompt[0]["start"], prompt[-1]["end"], prompt[-1]["version"]) == (0, meta["prompt_tokens"], "v2")


def test_a_document_with_no_page_group_in_the_engine_is_still_live(engine, gap):
    with pytest.raises(RequestError, match="Duplicate"):
        read(engine, PAGES, 1, rid="gap")
    assert not engine._service._calls.is_idle  # so a drain waits
    engine.abort("gap")
    *_, last = gap[0]
    assert (last["meta_info"]["finish_reason"]["type"], len(last["output_ids"])) == ("abort", 5)


def test_logprobs_have_their_limit_over_all_page_groups(engine, monkeypatch):
    monkeypatch.setattr("headrace.service.protocol.limits.MAX_CALL_LOGPROBS", 7)
    with pytest.raises(RequestError, match="logprobs have passed the limit"):
        read(engine, PAGES, 3, return_logprob=True)


def test_deferred_replies_are_refused(engine):
    engine.defer_replies(lambda _: None)
    with pytest.raises(RequestError, match="defers its replies"):
        read(engine, PAGES, 2)
    engine.defer_replies(None)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_disaggregated_worker_refuses_a_document(tiny_smolvlm, role):
    flags = {"disaggregation_mode": role, "disaggregation_bootstrap_port": 0, "max_total_tokens": 1024}
    with Engine(model_path=str(tiny_smolvlm), **flags) as engine:
        with pytest.raises(RequestError, match="`document` does not work with --disaggregation-mode"):
            read(engine, PAGES[:2], 2)
        assert engine._service._calls.is_idle


def test_a_tiff_is_its_pages_and_none_is_dropped_in_silence(engine):
    tiff = vision.saved(PAGES[0], "TIFF", save_all=True, append_images=PAGES[1:3], compression="tiff_lzw")
    assert read(engine, tiff, 4)["meta_info"]["windows"] == read(engine, PAGES[:3], 4)["meta_info"]["windows"]
    with pytest.raises(RequestError, match="Pillow image with several pages"):
        read(engine, Image.open(BytesIO(tiff)), 4)


def test_a_model_without_modes_refuses_one(engine):
    with pytest.raises(RequestError, match=r"`images_config.image_mode` is 'base', but this model has no modes"):
        read(engine, PAGES[:2], 2, images_config={"image_mode": "base"})


def test_a_timeout_and_a_shutdown_each_end_the_whole_document(tiny_smolvlm):
    with Engine(model_path=str(tiny_smolvlm), max_total_tokens=4096, running_timeout=0.001) as engine:
        with pytest.raises(RequestError, match="ran for more"):
            read(engine, write_pdf(["a", "b", "c"]), None)
        engine.pause_generation("in_place")
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(read, engine, PAGES, None)
            wait_until(lambda: parked(engine))
            engine.shutdown()
            with pytest.raises(RequestError, match="shutting down"):
                reply.result()


def test_a_chain_stays_on_one_replica_with_its_adapter_drafts_and_hicache(engine, tiny_smolvlm, tmp_path):
    adapter = write_adapter(tmp_path / "a", None, ["o_proj"], weights=adapter_weights(tiny_smolvlm, ["o_proj"]))
    engine.load_lora_adapter("a", adapter)
    sampling = ENDLESS | {"max_new_tokens": 6}
    parts = [engine.generate(PROMPT, sampling, image_data=page, lora_path="a")["output_ids"] for page in PAGES[:4]]
    flags = {"speculative_algorithm": "NGRAM", "enable_hierarchical_cache": True, "hicache_ratio": 2, "threads": 1}
    with Engine(model_path=str(tiny_smolvlm), max_total_tokens=1024, dp_size=2, **flags) as pair:
        pair.load_lora_adapter("a", adapter)
        for rid, asked in [("first", None), ("second", None), ("third", 1)]:
            reply = read(pair, PAGES[:4], 6, lora_path="a", rid=rid, routed_dp_rank=asked)
            ranks = [view.dp_rank for view in pair._service._recorder.recent(rid, 9)]
            assert ranks == [reply["meta_info"]["dp_rank"]] * 4 == [int(rid != "first")] * 4
            assert reply["output_ids"] == [token for part in parts for token in part]
        assert pair.unload_lora_adapter("a").success


def test_unlimited_ocr_answers_past_its_attention_window_in_each_page_group(tiny_ocr):
    pdf, length = write_pdf(["One", "Two", "Three"]), 3 * ocr.WINDOW
    with Engine(model_path=str(tiny_ocr), max_total_tokens=2048) as engine:
        options = {"pages_per_window": 2, "max_window_tokens": length, "dpi": 72}
        budget = {"max_new_tokens": 2 * length - 5}
        reply = engine.generate("<image>Parse.", ENDLESS | budget, image_data=pdf, document=options)
        assert engine.flush_cache().success
        pages, sampling = rendered(pdf, 72), ENDLESS | {"max_new_tokens": length}
        first = engine.generate("<image><image>Parse.", sampling, image_data=pages[:2])
        second = engine.generate("<image>Parse.", sampling, image_data=pages[2])
    assert reply["output_ids"] == first["output_ids"] + second["output_ids"][:-5]


SIGNS = ["MILL LANE", "OPEN DAILY", "NO PARKING", "FRESH BREAD", "KEEP LEFT", "WET PAINT"]


@pytest.mark.soak
@pytest.mark.parametrize("count", [2, 6])
def test_smolvlm_reads_a_pdf_as_it_reads_its_pages_one_by_one(count):
    pdf, greedy = write_pdf(SIGNS[:count], (280, 150), 28), {"temperature": 0, "max_new_tokens": 24 * count}
    text = "<|im_start|>User:<image>What does the page say?<end_of_utterance>\nAssistant:"
    flags = {"max_total_tokens": 1024, "mm_process_config": {"image": {"size": {"longest_edge": 512}}}}
    with Engine(model_path=str(vision.smolvlm_folder("*.safetensors")), **flags) as engine:
        reply = engine.generate(text, greedy, image_data=pdf, document={})
        if count > 2:  # encoding each page again takes seconds
            assert engine.flush_cache().success
        parts = [engine.generate(text, greedy, image_data=page) for page in rendered(pdf)]
    assert reply["text"] == "\n\n".join(part["text"] for part in parts)
    assert reply["output_ids"] == [token for part in parts for token in part["output_ids"]]
    assert reply["meta_info"]["finish_reason"]["type"] == "stop"
    for sign, window in zip(SIGNS[:count], reply["meta_info"]["windows"], strict=True):
        assert sign in window["text"].upper()
