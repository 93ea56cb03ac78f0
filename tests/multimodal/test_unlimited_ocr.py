"""Unlimited-OCR against transformers, and against itself under other schedules."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import Engine
from headrace.core.errors import LaunchError, RequestError
from headrace.core.step import StepPlan, pages_for
from headrace.models.vision import chunking
from headrace.multimodal.reader import ImageReader
from headrace.scheduler.scheduler import Scheduler
from tests.multimodal.test_models import ENGINE_FLAGS, GREEDY, answer, ask
from tests.support import ocr, plans, vision
from tests.support.server import Server
from tests.support.vision import noise

TEXT = "<image>Parse this, and then <image> too."
IMAGES = [noise(90, 64), noise(20, 29, seed=1)]  # a 3 x 2 grid of tiles, and an image too small to tile
LONG = GREEDY | {"max_new_tokens": 6 * ocr.WINDOW}
SIZES = [(1, 1), (31, 31), (32, 31), (54, 54), (44, 44), (43, 43), (200, 4), (5, 140), (63, 93), (100, 57), (77, 201)]
PUBLISHED = {
    "model.image_newline",
    "model.view_seperator",
    "model.projector.layers.weight",
    "model.sam_model.pos_embed",
    "model.sam_model.blocks.0.attn.rel_pos_h",
    "model.sam_model.neck.2.weight",
    "model.sam_model.net_3.weight",
    "model.vision_model.embeddings.class_embedding",
    "model.vision_model.transformer.layers.0.self_attn.qkv_proj.bias",
    "model.layers.1.mlp.experts.5.up_proj.weight",
    "model.layers.1.mlp.shared_experts.down_proj.weight",
}


@pytest.fixture(scope="module")
def oracle(tiny_ocr):
    return vision.load_oracle(tiny_ocr)


@pytest.fixture(scope="module")
def engine(tiny_ocr):
    with Engine(model_path=str(tiny_ocr), chunked_prefill_size=37, **ENGINE_FLAGS) as engine:
        yield engine


@pytest.fixture(scope="module")
def alone(engine):
    return ask(engine, TEXT, IMAGES, LONG, logprob_start_len=0)


def mm_items_of(info, image):
    reader = ImageReader(info.model.images, 1 << 20, 1 << 20)
    return reader.mm_items(reader.open(image), "")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"min_patches": 1, "max_patches": 12, "background_color": [1, 2, 3], "resample": 2},
        {"crop_to_patches": False},
        {"crop_to_patches": False, "maximum_pad_value": 53},
    ],
)
def test_pixels_and_token_counts_are_those_of_transformers(tiny_ocr, tokenizer, settings):
    _, info = plans.load(tiny_ocr, mm_process_config={"image": settings})
    for image in (noise(*size) for size in SIZES):
        mm_items = mm_items_of(info, image)
        expected = ocr.ocr_inputs(tokenizer, "<image>", [image], do_rescale=False, do_normalize=False, **settings)
        *tile_rows, view = (np.frombuffer(each.pixels, np.uint8).reshape(each.height, -1, 3) for each in mm_items)
        tiles = [tile for tile_row in tile_rows for tile in np.hsplit(tile_row, tile_row.shape[1] // 31)]
        theirs = [*expected.get("pixel_values_local", []), *expected["pixel_values"]]
        for found, wanted in zip([*tiles, view], theirs, strict=True):
            assert np.array_equal(found, wanted.permute(1, 2, 0)), image.size
        assert sum(mm_item.length for mm_item in mm_items) == expected["input_ids"].numel()


@pytest.mark.parametrize(
    ("backend", "chunk_rows", "settings"),
    [
        ("reference", 2048, {}),
        (plans.FLOAT32_SET, 2048, {}),
        (plans.FLOAT32_SET, 96, {"size": {"height": 70, "width": 9}, "tile_size": 12, "max_patches": 2}),
        (plans.FLOAT32_SET, 2048, {"tile_size": 54, "min_patches": 1, "max_patches": 1}),
    ],
)
def test_the_encoders_match_transformers(tiny_ocr, oracle, tokenizer, monkeypatch, backend, chunk_rows, settings):
    """Covers chunked attention, grids larger than trained, and tiles the size of SAM's window or of the view."""
    monkeypatch.setattr(chunking, "CHUNK_ROWS", chunk_rows)
    model, info = plans.load(tiny_ocr, backend, dtype="float32", mm_process_config={"image": settings})
    mm_items = mm_items_of(info, IMAGES[0])
    while not model.has_encoded(mm_items, 0):
        model.launch(StepPlan([], "default", encoder_inputs=mm_items))
    found = np.concatenate(list(map(model._runner.multimodal.encoder_cache.embeddings, mm_items)))
    with torch.no_grad():
        inputs = ocr.image_processor(**settings)(IMAGES[:1], return_tensors="pt")
        (expected,) = oracle.get_image_features(**inputs).pooler_output
    errors = np.abs(found - expected.numpy()) / expected.std().item()
    assert errors.mean() < 0.001 and errors.max() < 0.01


def test_a_prompt_and_an_output_of_many_answer_windows_match_transformers(oracle, tokenizer, alone):
    inputs = ocr.ocr_inputs(tokenizer, TEXT, IMAGES)
    assert alone["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    tokens = alone["output_ids"]
    logprobs, best = ocr.expected_answer(oracle, inputs, tokens)
    assert (best - logprobs).max() < 0.002  # transformers picks the same tokens, except at near ties
    unbounded = vision.expected_logprobs(oracle, inputs, tokens)  # as if the answer were part of the prompt
    found = [logprob for logprob, _, _ in (*alone["meta_info"]["input_token_logprobs"][1:], *answer(alone))]
    errors = np.abs(np.concatenate([unbounded[: -len(tokens)], logprobs]) - found)
    assert errors.mean() < 0.002 and errors.max() < 0.02
    assert np.abs(unbounded[-len(tokens) :] - logprobs).mean() > 0.1


@pytest.mark.parametrize("flags", [{"speculative_algorithm": "NGRAM"}, {"enable_hierarchical_cache": True}])
def test_the_answer_is_the_same_in_a_batch_and_after_a_retraction(tiny_ocr, engine, alone, flags):
    """The pool cannot hold two prompts and one output, and requests are retracted well past their answer windows."""
    other = ask(engine, "So " + TEXT, IMAGES, LONG)
    pool = 2 * len(alone["prompt_token_ids"]) + 112
    with Engine(
        model_path=str(tiny_ocr), **ENGINE_FLAGS | {"max_total_tokens": pool, "threads": 2}, **flags
    ) as crowded:
        replies = retracted_midway(crowded, [TEXT, "So " + TEXT, TEXT])
    assert list(map(answer, replies)) == [answer(alone), answer(other), answer(alone)]
    assert replies[0]["meta_info"]["num_retractions"] and replies[2]["meta_info"]["cached_tokens"]


def retracted_midway(engine, texts):
    retracted, commit = [], Scheduler.commit

    def commit_and_retract(scheduler, result):
        commit(scheduler, result)
        if not retracted and any(req.output_length > 4 * ocr.WINDOW for req in scheduler.lists.decoding):
            retracted.append(scheduler.retract_all())

    with patch.object(Scheduler, "commit", commit_and_retract):
        return ask(engine, texts, [IMAGES] * len(texts), LONG)


def test_an_answer_sent_back_as_a_prompt_is_read_as_one(engine, oracle, tokenizer, alone):
    ids = alone["prompt_token_ids"] + alone["output_ids"]
    reply = ask(engine, None, IMAGES, GREEDY | {"max_new_tokens": 1}, input_ids=ids)
    assert reply["meta_info"]["cached_tokens"] == len(alone["prompt_token_ids"]) // 16 * 16
    inputs = ocr.ocr_inputs(tokenizer, TEXT, IMAGES)
    expected = vision.expected_logprobs(oracle, inputs, alone["output_ids"] + reply["output_ids"])
    assert answer(reply)[0][0] == pytest.approx(expected[-1], abs=0.01)


def test_an_answer_may_outgrow_the_pool_if_its_window_fits(tiny_ocr, alone):
    prompt = alone["prompt_token_ids"]
    pool = (pages_for(len(prompt)) + 3) * 16
    with Engine(model_path=str(tiny_ocr), **ENGINE_FLAGS | {"max_total_tokens": pool}) as engine:
        assert answer(ask(engine, TEXT, IMAGES, LONG)) == answer(alone)
        for ids in [5] * (pool - 47), [5] * pool:
            with pytest.raises(RequestError, match=f"maximum context length.* {pool} "):
                engine.generate(input_ids=ids, sampling_params=LONG)
        unlimited = engine.generate(input_ids=[5] * (pool - 47), sampling_params={"ignore_eos": True})
        assert len(unlimited["output_ids"]) == 47


def test_a_chat_needs_no_template_and_has_its_images_first(tiny_ocr, engine):
    expected = ask(engine, "<|im_start|>Read.<image><image>Parse\nthem.", IMAGES)
    images = [{"type": "image_url", "image_url": {"url": vision.data_url(image)}} for image in IMAGES]
    parts = [{"type": "text", "text": "Parse"}, images[0], {"type": "text", "text": "them."}, images[1]]
    messages = [{"role": "system", "content": "Read."}, {"role": "user", "content": parts}]
    with Server(tiny_ocr, "--dtype", "float32", "--max-total-tokens", 4096) as server:
        assert server.post("/tokenize", {"messages": messages}).json()["tokens"] == expected["prompt_token_ids"]
        reply = server.post("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 12})
    assert reply.json()["choices"][0]["message"]["content"] == expected["text"]


def test_the_published_config_loads_without_a_warning(tiny_ocr, tmp_path, alone, caplog):
    folder, text = shutil.copytree(tiny_ocr, tmp_path / "published"), vision.TEXT_CONFIG | ocr.TEXT_CONFIG
    text |= {"first_k_dense_replace": 1, "kv_lora_rank": None, "q_lora_rank": None, "use_mla": False, "n_group": 1}
    config = {
        "architectures": ["UnlimitedOCRForCausalLM"],
        "model_type": "unlimited-ocr",
        "language_config": text | {"architectures": ["DeepseekOCRForCausalLM"], "sliding_window_size": ocr.WINDOW},
        "sliding_window": ocr.WINDOW,
        "vision_config": ocr.VISION_CONFIG | {"model_type": "vision", "width": {"sam_vit_b": {"width": 24}}},
        "image_token_id": vision.PLACEHOLDER,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "processor_config.json").write_text(json.dumps(ocr.PREPROCESSOR | {"image_mean": [0.5] * 3}))
    tensors = load_file(folder / "model.safetensors")
    assert tensors.keys() >= PUBLISHED
    unused = {"model.vision_model.embeddings.patch_embedding.weight": torch.ones(20, 3, 2, 2)}
    save_file(tensors | unused, folder / "model.safetensors")
    with Engine(model_path=str(folder), **ENGINE_FLAGS) as engine:
        assert answer(ask(engine, TEXT, IMAGES, LONG)) == answer(alone)
        assert "has no use" not in caplog.text
        assert engine.update_weights_from_disk(tiny_ocr)[0]


def test_new_weights_reach_both_encoders_under_the_names_in_memory(oracle, tmp_path, alone):
    with Engine(model_path=str(ocr.write_tiny_ocr(tmp_path, seed=1)), **ENGINE_FLAGS) as engine:
        assert answer(ask(engine, TEXT, IMAGES)) != answer(alone)[:12]
        assert engine.update_weights_from_tensor(oracle.state_dict())[0]
        assert answer(ask(engine, TEXT, IMAGES)) == answer(alone)[:12]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"architectures": ["UnlimitedOCRV2ForCausalLM"]}, "Unlimited-OCR version 2"),
        ({"sparse_attention_config": {"training_stage": "dash"}}, "Unlimited-OCR version 2"),
        ({"topk_method": "group_limited_greedy"}, "topk_method"),
        ({"sliding_window": None}, "sliding_window"),
        ({"layer_types": ["full_attention"] * 3}, "layer_types"),
        ({"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ({"vision_config": {"sam_config": {"use_rel_pos": False}}}, "use_rel_pos"),
        ({"vision_config": {"encoder_config": {"hidden_size": 32}}}, "downsample_channels"),
    ],
)
def test_a_config_is_refused_by_name(tiny_ocr, overrides, cause):
    with pytest.raises(LaunchError, match=cause):
        Engine(model_path=str(tiny_ocr), json_model_override_args=overrides)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": "{}"}, "STANDALONE"),
        ({"mm_process_config": {"image": {"min_patches": 7}}}, "min_patches"),
        ({"mm_process_config": {"image": {"tile_size": 2}}}, "tile_size"),
    ],
)
def test_a_launch_is_refused_by_name(tiny_ocr, options, cause):
    options = {name: str(tiny_ocr) if value == "{}" else value for name, value in options.items()}
    with pytest.raises(LaunchError, match=cause):
        Engine(model_path=str(tiny_ocr), **options)


def test_two_ranks_agree_with_one(tiny_ocr, alone):
    with Engine(model_path=str(tiny_ocr), tp_size=2, **ENGINE_FLAGS) as engine:
        found = answer(ask(engine, TEXT, IMAGES))
    assert [each[0] for each in found] == pytest.approx([each[0] for each in answer(alone)[:12]], abs=2e-3)
