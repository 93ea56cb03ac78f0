"""SmolVLM and Qwen2.5-VL through `Engine`: against transformers, and against themselves under other schedules."""

import json
import shutil

import numpy as np
import peft
import pytest

from headrace import Engine
from headrace.core.errors import LaunchError, RequestError
from headrace.models.vision import chunking
from headrace.runner import encoder_cache
from headrace.service.protocol import limits
from tests.support import vision
from tests.support.adapters import adapter_weights, write_adapter
from tests.support.vision import PLACEHOLDER, noise

TEXT = "Look at <image> and then, a good while later in this rather long sentence, at <image>. What differs?"
IMAGES = [noise(70, 45), noise(31, 64, seed=1)]
GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
# In float32, because some CPUs round activations for bfloat16 weights, and these large weights magnify that.
ENGINE_FLAGS = {"max_total_tokens": 4096, "threads": 1, "dtype": "float32"}


@pytest.fixture(scope="module", params=["tiny_smolvlm", "tiny_qwen"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def shared_engine(folder):
    with Engine(model_path=str(folder), chunked_prefill_size=7, **ENGINE_FLAGS) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    assert shared_engine.flush_cache(timeout=60).success
    return shared_engine


@pytest.fixture
def encoded(monkeypatch):
    """Records the hash token of each multimodal item whose encoding starts."""
    tokens, job = [], encoder_cache._EncodingJob
    monkeypatch.setattr(encoder_cache, "_EncodingJob", lambda token, *rest: tokens.append(token) or job(token, *rest))
    return tokens


def ask(engine, text=TEXT, images=IMAGES, sampling=GREEDY, **options):
    return engine.generate(
        text, sampling, image_data=images, return_logprob=True, return_prompt_token_ids=True, **options
    )


def answer(reply):
    return reply["meta_info"]["output_token_logprobs"]


def assert_as_in_transformers(engine, folder, tokenizer, text=TEXT, images=IMAGES):
    make = vision.qwen_inputs if (folder / "preprocessor_config.json").exists() else vision.smol_inputs
    inputs, reply = make(tokenizer, text, images), ask(engine, text, images, logprob_start_len=0)
    assert reply["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    logprobs, tokens, _ = zip(*reply["meta_info"]["input_token_logprobs"][1:], *answer(reply), strict=True)
    assert list(tokens) == reply["prompt_token_ids"][1:] + reply["output_ids"]
    errors = np.abs(vision.expected_logprobs(vision.load_oracle(folder), inputs, reply["output_ids"]) - logprobs)
    assert errors.mean() < 0.002 and errors.max() < 0.02


def test_logprobs_match_transformers(engine, folder, tokenizer):
    assert_as_in_transformers(engine, folder, tokenizer)


def test_an_image_larger_than_an_encoder_chunk_matches_transformers(tiny_qwen, tokenizer, tmp_path, monkeypatch):
    """The image's 22 x 14 patches do not fill their last page. The checkpoint has the published, flat config."""
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 96)
    with Engine(model_path=str(vision.write_flat_qwen(tiny_qwen, tmp_path / "older")), **ENGINE_FLAGS) as engine:
        assert_as_in_transformers(engine, tiny_qwen, tokenizer, "<image>Well?", [noise(66, 42)])


def test_the_answer_is_the_same_under_any_schedule(engine, folder, monkeypatch):
    """The encoder cache keeps nothing here, so retracted requests must encode their images again."""
    texts = [f"{start} {TEXT} {TEXT[:7]}" for start in ("A", "B", "C", "D")]
    sampling = GREEDY | {"max_new_tokens": 80}
    alone = [ask(engine, text, sampling=sampling) for text in texts]
    monkeypatch.setattr(encoder_cache, "MAX_CACHED_BYTES", 0)
    pool = 2 * len(alone[0]["prompt_token_ids"]) + 96
    flags = ENGINE_FLAGS | {"max_total_tokens": pool, "speculative_algorithm": "NGRAM", "threads": 2}
    with Engine(model_path=str(folder), **flags) as crowded:
        together = ask(crowded, texts, [IMAGES] * len(texts), sampling)
    assert list(map(answer, together)) == list(map(answer, alone))
    assert any(reply["meta_info"]["num_retractions"] for reply in together)


def test_the_prefix_cache_goes_by_content_and_an_image_is_encoded_once(engine, encoded):
    first = ask(engine, sampling=GREEDY | {"n": 3})[0]
    ids, num_items = first["prompt_token_ids"], len(encoded)
    again = ask(engine, images=[vision.saved(IMAGES[0]), vision.data_url(IMAGES[1])])
    assert again["meta_info"]["cached_tokens"] == (len(ids) - 1) // 16 * 16
    assert answer(again) == answer(first)
    moved = ask(engine, "So. " + TEXT)
    assert moved["meta_info"]["cached_tokens"] == 0
    assert len(encoded) == len(set(encoded)) == num_items

    other = ask(engine, images=[IMAGES[0], noise(31, 64, seed=2)])
    assert other["prompt_token_ids"] == ids
    assert 0 < other["meta_info"]["cached_tokens"] < again["meta_info"]["cached_tokens"]
    assert answer(other) != answer(first)
    assert ask(engine, None, None, input_ids=ids)["meta_info"]["cached_tokens"] == 0


def test_hicache_spares_the_vision_encoder_after_a_restart(tiny_qwen, tmp_path, encoded):
    def first_reply(images=IMAGES, **options):
        hicache = {"enable_hierarchical_cache": True, "hicache_storage_dir": str(tmp_path)}
        with Engine(model_path=str(tiny_qwen), **hicache, **ENGINE_FLAGS, **options) as engine:
            encoded.clear()
            return ask(engine, TEXT + " Say." * 16, images)

    cold, warm = first_reply(), first_reply()
    assert (answer(warm), encoded) == (answer(cold), [])
    assert first_reply(IMAGES[::-1])["meta_info"]["cached_tokens"] == 0
    assert first_reply(mm_process_config={"image": {"image_mean": 0}})["meta_info"]["cached_tokens"] == 0


def test_token_ids_may_hold_one_placeholder_or_all_of_them(engine, tokenizer):
    expected = ask(engine)
    for ids in tokenizer.encode(TEXT), expected["prompt_token_ids"]:
        assert answer(ask(engine, None, input_ids=ids)) == answer(expected)
    scattered = [*expected["prompt_token_ids"], PLACEHOLDER]
    scattered.remove(PLACEHOLDER)
    for ids in scattered, [5, PLACEHOLDER], [5]:
        with pytest.raises(RequestError, match="`image_data` has 2 images"):
            ask(engine, None, input_ids=ids)


def test_a_batch_gives_each_prompt_its_images(engine):
    texts, images = ["<image>?", "None?", TEXT], [IMAGES[1], None, IMAGES]
    assert list(map(answer, ask(engine, texts, images))) == [
        answer(ask(engine, *each)) for each in zip(texts, images, strict=True)
    ]


def test_a_session_remembers_its_images(engine):
    session = engine.open_session()
    first = ask(engine, "Here <image>", IMAGES[0], session_params={"id": session})
    assert engine.flush_cache(timeout=60).success
    turn = {"id": session, "rid": first["meta_info"]["id"]}
    second = ask(engine, "<image> there", IMAGES[1], session_params=turn)
    assert answer(second) == answer(ask(engine, None, input_ids=second["prompt_token_ids"]))
    with pytest.raises(RequestError, match="inside an image"):
        ask(engine, "a", None, session_params=turn | {"offset": first["prompt_token_ids"].index(PLACEHOLDER) + 1})


def test_other_streams_go_on_while_an_image_is_encoded(engine, monkeypatch):
    steps, work = [], encoder_cache.EncoderCache.encode
    monkeypatch.setattr(
        encoder_cache.EncoderCache, "encode", lambda self, needed: (steps.append(bool(needed)), work(self, needed))
    )
    endless = GREEDY | {"max_new_tokens": 400}
    ask(engine, ["Go on", "<image>"], [None, IMAGES[0]], [endless, GREEDY])
    assert sum(steps) > 3
    assert len(steps) == 400  # the stream had a token from every step


def test_a_failed_encoding_fails_its_request_and_is_tried_again(engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(chunking.StageGroup, "run_attention", None)
        with pytest.raises(RequestError, match="Encoding an image failed"):
            ask(engine)
    assert len(ask(engine)["output_ids"]) == 12


def test_a_failed_encoding_harms_no_other_request(engine, monkeypatch):
    stream = engine.generate("Go on", GREEDY | {"max_new_tokens": 400}, stream=True)
    next(stream)
    monkeypatch.setattr(chunking.StageGroup, "run_attention", None)
    with pytest.raises(RequestError, match="Encoding an image failed"):
        ask(engine)
    *_, last = stream
    assert last["meta_info"]["finish_reason"]["type"] == "length"


def test_an_adapter_may_change_the_decoder_but_not_the_vision_encoder(tiny_smolvlm, tokenizer, tmp_path):
    weights = adapter_weights(tiny_smolvlm, ["o_proj"])
    with Engine(model_path=str(tiny_smolvlm), **ENGINE_FLAGS) as engine:
        assert engine.load_lora_adapter(
            "text", write_adapter(tmp_path / "text", None, ["o_proj"], weights=weights)
        ).success
        reply = ask(engine, lora_path="text")
        refusal = engine.load_lora_adapter("vision", write_adapter(tmp_path / "vision", tiny_smolvlm, ["q_proj"]))
    assert not refusal.success and "vision_model" in refusal.error_message
    oracle = peft.PeftModel.from_pretrained(vision.load_oracle(tiny_smolvlm), tmp_path / "text")
    expected = vision.expected_logprobs(oracle, vision.smol_inputs(tokenizer, TEXT, IMAGES), reply["output_ids"])
    assert np.abs(expected[-12:] - [logprob for logprob, _, _ in answer(reply)]).mean() < 0.01


def test_new_weights_reach_the_vision_encoder_also_after_an_offload(folder, tmp_path):
    is_qwen = (folder / "preprocessor_config.json").exists()
    newer = (vision.write_tiny_qwen if is_qwen else vision.write_tiny_smolvlm)(tmp_path, seed=1)
    with Engine(model_path=str(newer), **ENGINE_FLAGS) as engine:
        expected = answer(ask(engine))
        assert engine.update_weights_from_disk(folder)[0]
        assert answer(ask(engine)) != expected
        assert engine.update_weights_from_tensor(vision.load_oracle(newer).state_dict())[0]
        assert answer(ask(engine)) == expected
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert answer(ask(engine)) == expected


@pytest.mark.parametrize(
    ("limit", "status"), [("MAX_CALL_IMAGES", 400), ("MAX_CALL_PIXELS", 400), ("MAX_LIVE_PIXEL_BYTES", 503)]
)
def test_the_limits_of_a_call(engine, monkeypatch, limit, status):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(RequestError, match="limit") as caught:
        ask(engine)
    assert caught.value.status == status


def test_a_prompt_is_measured_before_decoding_and_never_truncated(tiny_qwen):
    engine = Engine(model_path=str(tiny_qwen), context_length=64, allow_auto_truncate=True, **ENGINE_FLAGS)
    with engine, pytest.raises(RequestError, match="maximum context length"):
        ask(engine, "<image>", vision.saved(noise(90, 90))[:-200])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"is_embedding": True}, "--is-embedding"),
        ({"mm_process_config": {"image": {"do_resize": False}}}, "do_resize"),
        ({"mm_process_config": {"image": {"merge_size": 3}}}, "merge_size"),
        ({"mm_process_config": {"max_pixels": 1000}}, "must look like"),
        ({"limit_mm_data_per_request": {"image": "many"}}, "--limit-mm-data-per-request"),
        ({"limit_mm_data_per_request": {"video": 1, "images": 1}}, "unknown field `images`"),
        ({"json_model_override_args": {"rope_scaling": {"mrope_section": [1, 1, 1]}}}, "mrope_section"),
        ({"json_model_override_args": {"vision_config": {"hidden_act": "relu"}}}, "hidden_act"),
    ],
)
def test_a_launch_is_refused_by_name(tiny_qwen, options, cause):
    with pytest.raises(LaunchError, match=cause):
        Engine(model_path=str(tiny_qwen), **ENGINE_FLAGS, **options)


def test_a_checkpoint_without_its_preprocessor_is_refused(tiny_smolvlm, tmp_path):
    shutil.copyfile(tiny_smolvlm / "config.json", tmp_path / "config.json")
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    with pytest.raises(LaunchError, match=r"preprocessor_config\.json"):
        Engine(model_path=str(tmp_path))


def test_a_misspelt_image_setting_gets_a_warning(folder, caplog):
    image = {"max_pixel": 9, "image_mean": 0.4, "size": {"longest_edge": 200, "shortest": 9}}
    with Engine(model_path=str(folder), mm_process_config={"image": image}, **ENGINE_FLAGS):
        warned = [message.split("'")[1] for message in caplog.messages if "--mm-process-config" in message]
    assert warned == ["max_pixel", "size.shortest"]


def test_image_settings_for_a_text_model_get_a_warning(tiny_model, caplog):
    with Engine(model_path=str(tiny_model), mm_process_config={"image": {"max_pixels": 9}}, **ENGINE_FLAGS):
        assert "--mm-process-config has no effect" in caplog.text
