"""Images for Gemma 3 and Gemma 4: against transformers, and against themselves under other schedules."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    Gemma4ImageProcessorPil,
    get_aspect_ratio_preserving_size,
)

from headrace import Engine
from headrace.core.errors import LaunchError, RequestError
from headrace.core.multimodal import ImageInfo, TokenBudgetLayout
from headrace.models.vision import chunking
from headrace.multimodal.preprocessing import plan_preprocessing
from tests.support import gemma, vision
from tests.support.adapters import adapter_weights, write_adapter
from tests.support.server import Server
from tests.support.vision import PLACEHOLDER, noise

# The second image lies across position 256, where attention begins a new block of keys.
TEXT = "Look at this one:\n{0} and then" + ", and on" * 46 + "{1} at {0}. What differs?"
IMAGES = [noise(70, 45), noise(31, 64, seed=1)]
GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
ENGINE_FLAGS = {"max_total_tokens": 4096, "threads": 1, "dtype": "float32"}
one_of_each_generation = pytest.mark.parametrize("form", ["gemma3", "experts"], indirect=True, scope="module")


@pytest.fixture(scope="module", autouse=True)
def _small_encoder_chunks():
    """An image then takes several chunks of the vision encoder, as it does with the published models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunking, "CHUNK_ROWS", 96)
        yield


@pytest.fixture(scope="module", params=["gemma3", "experts", "embeddings", "unified"])
def form(request):
    return request.param


@pytest.fixture(scope="module")
def folder(form, tmp_path_factory):
    return gemma.write_multimodal(tmp_path_factory.mktemp(form), form)


@pytest.fixture(scope="module")
def text(form):
    return TEXT.format(gemma.marker_of(form), ", and on" * 16 * (form == "gemma3"))


@pytest.fixture(scope="module")
def shared_engine(folder):
    with Engine(model_path=str(folder), **ENGINE_FLAGS) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    assert shared_engine.flush_cache(timeout=60).success
    return shared_engine


def ask(engine, text, images=IMAGES, sampling=GREEDY, **options):
    return engine.generate(
        text, sampling, image_data=images, return_logprob=True, return_prompt_token_ids=True, **options
    )


def answer(reply):
    return reply["meta_info"]["output_token_logprobs"]


def processed(form, folder, text):
    """Returns the prompt's ids and the image inputs, as transformers makes them."""
    names = {"image_token": "<image>", "boi_token": "<global-img>", "eoi_token": "<fake_token_around_image>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
    if form == "gemma3":
        images = Gemma3ImageProcessorPil(**gemma.GEMMA3_PREPROCESSOR)
        processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=gemma.GEMMA3_IMAGE_TOKENS)
        inputs = processor(text=text, images=[IMAGES], return_tensors="pt")
        return inputs["input_ids"][0].tolist(), {"pixel_values": inputs["pixel_values"]}
    # Gemma 4's own processors need torchvision. The Unified one makes each token's square of patches into one patch.
    merged = {"patch_size": 4, "pooling_kernel_size": 1} if form == "unified" else {}
    inputs = dict(Gemma4ImageProcessorPil(**gemma.GEMMA4_PREPROCESSOR | merged)(IMAGES, return_tensors="pt"))
    frames = [
        f"<global-img>{'<image>' * count}{names['eoi_token']}" for count in inputs.pop("num_soft_tokens_per_image")
    ]
    return tokenizer.encode(text.replace("<image>", "{}").format(*frames)), inputs


def expected_logprobs(form, folder, ids, image_inputs):
    oracle, ids = vision.load_oracle(folder), torch.tensor([ids])
    oracle.set_experts_implementation("eager")
    types = {"token_type_ids" if form == "gemma3" else "mm_token_type_ids": (ids[:, :-1] == PLACEHOLDER).int()}
    if form == "unified":  # Without these masks of `generate`, its full-attention layers would be bidirectional too.
        embeddings = oracle.get_input_embeddings()(ids[:, :-1])
        types = {
            "attention_mask": oracle.create_masks_for_generate(oracle.config, embeddings, None, None, None, **types)
        }
    with torch.no_grad():
        logits = oracle(input_ids=ids[:, :-1], **image_inputs, **types).logits[0]
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].numpy()


def test_logprobs_match_transformers(engine, form, folder, text):
    (ids, image_inputs), reply = processed(form, folder, text), ask(engine, text, logprob_start_len=0)
    assert reply["prompt_token_ids"] == ids
    assert ids[255] == ids[256] == PLACEHOLDER
    logprobs = [each[0] for each in reply["meta_info"]["input_token_logprobs"][1:] + answer(reply)]
    errors = np.abs(expected_logprobs(form, folder, ids + reply["output_ids"], image_inputs) - logprobs)
    assert errors.mean() < 0.002 and errors.max() < 0.02


@one_of_each_generation
def test_the_answer_is_the_same_chunked_batched_and_retracted(engine, folder, text):
    texts, sampling = [f"{'So. ' * count}{text}" for count in (0, 3, 7)], GREEDY | {"max_new_tokens": 70}
    alone = [ask(engine, each, sampling=sampling) for each in texts]
    pool = 2 * len(alone[0]["prompt_token_ids"]) + 112
    flags = ENGINE_FLAGS | {"max_total_tokens": pool, "chunked_prefill_size": 7, "threads": 2}
    with Engine(model_path=str(folder), **flags) as crowded:
        together = ask(crowded, texts, [IMAGES] * len(texts), sampling)
    assert list(map(answer, together)) == list(map(answer, alone))
    assert any(reply["meta_info"]["num_retractions"] for reply in together)


def test_a_prefix_cache_hit_may_end_inside_an_image(engine, text):
    cold = ask(engine, text)
    assert engine.flush_cache(timeout=60).success
    ask(engine, text.replace("and then", "or else"))
    warm = ask(engine, text)
    cached = warm["meta_info"]["cached_tokens"]
    assert warm["prompt_token_ids"][cached - 1 : cached + 1] == [PLACEHOLDER] * 2
    assert answer(warm) == answer(cold)


@one_of_each_generation
def test_a_prompt_may_be_expanded_already(engine, form, text, tokenizer):
    reply = ask(engine, text)
    ids = reply["prompt_token_ids"]
    assert answer(ask(engine, None, input_ids=ids)) == answer(ask(engine, tokenizer.decode(ids))) == answer(reply)
    with pytest.raises(RequestError, match=f"has 2 images, but the prompt has 1 of the token {gemma.marker_of(form)}"):
        ask(engine, gemma.marker_of(form))


def test_new_weights_reach_the_vision_encoder_under_any_names(engine, form, folder, text, tmp_path):
    """The checkpoint has the published names, and transformers' `state_dict` has others."""
    expected, other = answer(ask(engine, text)), gemma.write_multimodal(tmp_path, form, seed=1)
    assert engine.update_weights_from_disk(other)[0]
    updated = answer(ask(engine, text))
    assert engine.update_weights_from_tensor(vision.load_oracle(folder).state_dict())[0]
    assert answer(ask(engine, text)) == expected != updated
    assert engine.update_weights_from_disk(folder)[0]
    assert answer(ask(engine, text)) == expected


@one_of_each_generation
def test_an_adapter_may_have_untrained_vision_modules(engine, folder, text, tmp_path):
    targets = ["self_attn.q_proj", "self_attn.q_proj.linear"]
    weights = adapter_weights(folder, targets)
    is_vision = {name: "vision_tower" in name for name in weights}
    adapters = {
        "text": {name: values for name, values in weights.items() if not is_vision[name]},
        "untrained": {name: values * (not (is_vision[name] and "lora_B" in name)) for name, values in weights.items()},
        "trained": weights,
    }
    loaded = [
        engine.load_lora_adapter(name, write_adapter(tmp_path / name, None, targets, weights=each)).success
        for name, each in adapters.items()
    ]
    assert loaded == [True, True, not any(is_vision.values())]
    plain, *adapted = (answer(ask(engine, text, lora_path=name)) for name in (None, "text", "untrained"))
    assert plain != adapted[0] == adapted[1]


def test_two_ranks_give_an_image_its_lookahead_and_its_per_layer_embeddings(tmp_path):
    folder, text = gemma.write_multimodal(tmp_path, "embeddings"), "Look at <image> and <image>."
    flags = ENGINE_FLAGS | {"json_model_override_args": {"use_bidirectional_attention": "vision"}}
    logprobs = []
    for tp_size in (1, 2):
        with Engine(model_path=str(folder), tp_size=tp_size, **flags) as engine:
            reply = ask(engine, text, logprob_start_len=0)
        logprobs.append([each[0] for each in reply["meta_info"]["input_token_logprobs"][1:]])
    np.testing.assert_allclose(*logprobs, atol=0.005)


def test_audio_weights_are_skipped_and_so_is_an_absent_vision_encoder(tmp_path, caplog):
    folder = gemma.write_multimodal(tmp_path, "embeddings")
    gemma.add_tensors(folder, {"model.audio_tower.layers.0.norm.weight": 3, "model.embed_audio.projection.weight": 3})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"vision_config": None}))
    with Engine(model_path=str(folder), **ENGINE_FLAGS) as engine, pytest.raises(RequestError, match="image"):
        ask(engine, "<image>", IMAGES[0])
    assert "no use" not in caplog.text


def test_a_fine_tune_that_saved_no_image_settings_gets_the_published_ones(tmp_path):
    folder = gemma.write_multimodal(tmp_path, "gemma3")
    (folder / "processor_config.json").unlink()
    with Engine(model_path=str(folder), **ENGINE_FLAGS) as engine:
        assert ask(engine, "<global-img>", IMAGES[0])["prompt_token_ids"].count(PLACEHOLDER) == 36


@one_of_each_generation
def test_unsupported_image_settings_are_refused_by_name(form, folder, tmp_path):
    shutil.copyfile(folder / "config.json", tmp_path / "config.json")
    shutil.copyfile(folder / "model.safetensors", tmp_path / "model.safetensors")
    for_gemma3 = [{"do_pan_and_scan": True}, {"size": {"height": 36, "width": 39}}]
    for_gemma4 = [{"max_soft_tokens": 100}, {"max_soft_tokens": 140}, {"pooling_kernel_size": 3}]
    for change in for_gemma3 if form == "gemma3" else for_gemma4:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(gemma.GEMMA4_PREPROCESSOR | change))
        with pytest.raises(LaunchError, match=next(iter(change))):
            Engine(model_path=str(tmp_path), **ENGINE_FLAGS)


@pytest.mark.parametrize("budget", [70, 280, 1120])
def test_gemma4s_sizes_equal_transformers(budget):
    layout = TokenBudgetLayout(budget)
    info = ImageInfo(placeholder=0, layout=layout, patch_size=16, merge_size=3, resample=3, scale=(), offset=())
    sizes = np.exp(np.random.default_rng(0).uniform(0, 11, (2000, 2))).astype(int).tolist()
    for width, height in [*sizes, (700, 10), (1, 1), (960, 672)]:
        expected = get_aspect_ratio_preserving_size(height, width, 16, budget * 9, 3)[::-1]
        assert plan_preprocessing((width, height), info).item_size == expected


def test_a_chat_frames_its_images_and_refuses_audio(tmp_path, tokenizer):
    folder, url = gemma.write_multimodal(tmp_path, "gemma3"), vision.data_url(IMAGES[0])
    image, audio = {"type": "image_url", "image_url": {"url": url}}, {"type": "input_audio", "input_audio": {}}
    with Server(folder, "--max-total-tokens", 4096) as server:

        def chat(*parts, **fields):
            body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "return_token_ids": True}
            return server.post("/v1/chat/completions", body | fields)

        ids = chat(image, {"type": "text", "text": "<global-img>?"}).json()["choices"][0]["prompt_token_ids"]
        refusal, document = chat(audio), chat(image, image, document={}, max_tokens=2)
    frame = f"\n\n<global-img>{'<image>' * gemma.GEMMA3_IMAGE_TOKENS}<fake_token_around_image>\n\n"
    assert tokenizer.decode(ids).startswith(f"<|im_start|>user\n{frame}<global-img>?<|im_end|>")
    assert ids.count(gemma.START) == 1  # The marker in the message's text stayed text.
    assert refusal.status_code == 400 and "audio" in refusal.text
    assert document.status_code == 200
