"""The Qwen families that read images: against transformers, and against themselves under other schedules."""

import functools
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import Engine
from headrace.core.errors import LaunchError, RequestError
from headrace.core.multimodal import FIRST_PSEUDO_TOKEN, MultiModalItem
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import ScheduledRequest, StepPlan
from headrace.models.vision import chunking, qwen
from headrace.runner import encoder_cache
from tests.multimodal.test_models import ENGINE_FLAGS, GREEDY, answer
from tests.multimodal.test_models import ask as ask_engine
from tests.support import vision
from tests.support.image_families import QWEN_FAMILIES, qwen_inputs, write_family
from tests.support.plans import FLOAT32_SET, load, run
from tests.support.vision import noise

TEXT = "Look at <|image_pad|> and then at <|image_pad|>, <|image_pad|>. What differs?"
# The first is shrunk to a grid larger than the learned one, and the last is enlarged.
IMAGES = [noise(90, 50), noise(13, 31, seed=1), noise(5, 7, seed=2)]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family, seed=0: write_family(tmp_path_factory.mktemp(family), family, seed))


def ask(engine, text=TEXT, images=IMAGES, **options):
    return ask_engine(engine, text, images, **options)


def start(folder, **flags):
    return Engine(model_path=str(folder), **ENGINE_FLAGS | flags)


def errors_from_transformers(engine, folder):
    inputs, reply = qwen_inputs(TEXT, IMAGES), ask(engine, logprob_start_len=0)
    assert reply["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    logprobs = [logprob for logprob, _, _ in (*reply["meta_info"]["input_token_logprobs"][1:], *answer(reply))]
    return np.abs(vision.expected_logprobs(vision.load_oracle(folder), inputs, reply["output_ids"]) - logprobs)


@pytest.mark.parametrize("family", QWEN_FAMILIES)
def test_logprobs_match_transformers(folder_of, family, monkeypatch):
    """The first image is larger than an encoder chunk."""
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 96)
    monkeypatch.setattr(qwen, "CHUNK_ROWS", 96)
    with start(folder_of(family)) as engine:
        errors = errors_from_transformers(engine, folder_of(family))
    assert errors.mean() < 0.002 and errors.max() < 0.02


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5"])
def test_the_answer_is_the_same_under_any_schedule(folder_of, family, monkeypatch):
    """The encoder cache keeps nothing in the crowded engine, so retracted requests must encode their images again."""
    texts, sampling = [f"{first} {TEXT}" for first in "ABCD"], GREEDY | {"max_new_tokens": 150}
    with start(folder_of(family)) as engine:
        alone = [ask(engine, text, sampling=sampling) for text in texts]
        cached = ask(engine, texts[0], sampling=sampling)
    assert cached["meta_info"]["cached_tokens"] and answer(cached) == answer(alone[0])
    monkeypatch.setattr(encoder_cache, "MAX_CACHED_BYTES", 0)
    pool = 2 * len(alone[0]["prompt_token_ids"]) + 96
    flags = {"max_total_tokens": pool, "chunked_prefill_size": 23, "speculative_algorithm": "NGRAM", "threads": 2}
    with start(folder_of(family), **flags) as crowded:
        together = ask(crowded, texts, [IMAGES] * len(texts), sampling=sampling)
    assert list(map(answer, together)) == list(map(answer, alone))
    assert any(reply["meta_info"]["num_retractions"] for reply in together)


def test_the_other_layout_of_stacked_experts_gives_the_same_answer(folder_of, tmp_path):
    folder = folder_of("qwen3_vl_moe")
    tensors = load_file(folder / "model.safetensors")
    flipped = {name: values.mT.contiguous() for name, values in tensors.items() if ".experts." in name}
    assert len(flipped) == 6
    save_file(tensors | flipped, shutil.copytree(folder, tmp_path / "flipped") / "model.safetensors")
    with start(folder) as engine, start(tmp_path / "flipped") as other:
        assert answer(ask(engine)) == answer(ask(other))


@pytest.mark.parametrize("transposed", [True, False])
def test_stacked_experts_may_be_in_fp8(folder_of, tmp_path, transposed):
    """Each block of 8 x 8 weights has a scale that is a power of two, so bfloat16 holds the same values exactly."""
    tensors, quantized = load_file(folder_of("qwen3_vl_moe") / "model.safetensors"), {}
    for name in [name for name in tensors if ".experts." in name]:
        count, rows, columns = tensors[name].shape
        grid = count, -(-rows // 8), -(-columns // 8)
        scales = 2.0 ** -torch.randint(4, 8, grid, generator=torch.Generator().manual_seed(0))
        spread = scales.repeat_interleave(8, 1).repeat_interleave(8, 2)[:, :rows, :columns]
        codes = (tensors[name] / spread).to(torch.float8_e4m3fn)
        tensors[name] = (codes.float() * spread).bfloat16()
        for suffix, values in ("", codes), ("_scale_inv", scales):
            quantized[name + suffix] = values if transposed else values.mT.contiguous()
    for name, saved in ("plain", tensors), ("fp8", tensors | quantized):
        save_file(saved, shutil.copytree(folder_of("qwen3_vl_moe"), tmp_path / name) / "model.safetensors")
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 8]}}
    with start(tmp_path / "plain") as plain, start(tmp_path / "fp8", json_model_override_args=config) as fp8:
        assert answer(ask(fp8)) == answer(ask(plain))


def encode(model, seed):
    mm_item = MultiModalItem(FIRST_PSEUDO_TOKEN + seed, 1, 10, 12, 30, noise(30, 12, seed).tobytes())
    while not model.has_encoded([mm_item], 0):
        model.launch(StepPlan([], "default", encoder_inputs=[mm_item]))
    return mm_item


def test_the_reference_backend_agrees_with_the_kernels(folder_of):
    def next_token(backend):
        model, _ = load(folder_of("qwen3_vl"), backend, dtype="float32")
        mm_item = encode(model, 0)
        tokens, options = [5, *[mm_item.token] * 10, 6], LogprobOptions()
        result = run(model, ScheduledRequest(0, 0, 0, tokens, ([0],), Sampler(), options, mm_items=[mm_item]))
        return result.logprobs[0][0]

    expected, found = next_token("reference"), next_token(FLOAT32_SET)
    assert found.token == expected.token and found.logprob == pytest.approx(expected.logprob, abs=0.005)


def test_the_encoder_cache_counts_deepstack_features(folder_of, monkeypatch):
    model, _ = load(folder_of("qwen3_vl"), "cpu")
    image_bytes = 10 * 3 * 36 * 4  # [tokens, 1 + DeepStack levels, hidden size] of float32
    monkeypatch.setattr(encoder_cache, "MAX_CACHED_BYTES", 3 * image_bytes - 1)
    mm_items = [encode(model, seed) for seed in range(3)]
    assert [model.has_encoded([mm_item], 0) for mm_item in mm_items] == [False, True, True]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_without_its_vision_encoder_a_model_gives_the_same_text(folder_of, family, caplog):
    with start(folder_of(family)) as whole, start(folder_of(family), language_model_only=True) as text_only:
        assert answer(ask(text_only, "Well?", None)) == answer(ask(whole, "Well?", None))
        with pytest.raises(RequestError, match=r"takes only text.*--language-model-only"):
            ask(text_only)
        assert text_only.update_weights_from_tensor(vision.load_oracle(folder_of(family)).state_dict())[0]
    assert "has no use for" not in caplog.text


def test_random_weights_need_only_a_config(folder_of, tmp_path):
    shutil.copy(folder_of("qwen3_vl") / "config.json", tmp_path)
    assert load(tmp_path, load_format="dummy")[1].model.images is None
    assert load(folder_of("qwen3_vl"), load_format="dummy")[1].model.images


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5"])
def test_two_ranks_match_transformers_and_take_new_weights(folder_of, family):
    older, newer = folder_of(family), folder_of(family, 1)
    with start(older, tp_size=2, chunked_prefill_size=23) as engine:
        assert errors_from_transformers(engine, older).mean() < 0.002
        assert engine.update_weights_from_disk(newer)[0]
        assert errors_from_transformers(engine, newer).mean() < 0.002
        alone = ask(engine, "So. " + TEXT)
        cached, _ = ask(engine, ["So. " + TEXT, "Other. " + TEXT], [IMAGES, IMAGES[::-1]])
    assert cached["meta_info"]["cached_tokens"] and answer(cached) == answer(alone)


@pytest.mark.parametrize(
    ("family", "override", "cause"),
    [
        ("qwen3_vl", {"rope_scaling": {"mrope_interleaved": False}}, "mrope_interleaved"),
        ("qwen3_vl", {"rope_scaling": {"mrope_section": [4, 4]}}, "mrope_section"),
        ("qwen3_vl", {"vision_config": {"deepstack_visual_indexes": [16, 8]}}, "deepstack_visual_indexes"),
        ("qwen3_vl", {"vision_config": {"deepstack_visual_indexes": [27]}}, "deepstack_visual_indexes"),
        ("qwen3_vl", {"vision_config": {"num_position_embeddings": 24}}, "num_position_embeddings"),
        ("qwen3_vl_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_5", {"vision_config": {"deepstack_visual_indexes": [1]}}, "deepstack_visual_indexes"),
    ],
)
def test_a_config_is_refused_by_name(folder_of, family, override, cause):
    with pytest.raises(LaunchError, match=cause):
        load(folder_of(family), json_model_override_args=override)
