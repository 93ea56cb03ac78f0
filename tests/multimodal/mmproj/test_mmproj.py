"""GGUF models with mmproj files that llama.cpp's converter wrote. `samples.py` says how they were made."""

import shutil

import gguf
import numpy as np
import pytest

from headrace import Engine
from headrace.cli.inspect_report import report
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError, RequestError
from headrace.models.loading.checkpoint import open_checkpoint
from tests.models.conftest import config, hub  # noqa: F401
from tests.multimodal.mmproj.samples import FAMILIES, FOLDER
from tests.multimodal.test_models import ENGINE_FLAGS, IMAGES, answer, ask
from tests.support.image_families import GEMMA4_TOKEN_LIMIT, QWEN_FAMILIES, QWEN_PIXELS, prompt_for, write_family
from tests.support.plans import load
from tests.support.server import Server
from tests.support.vision import data_url

MODEL, MMPROJ = "model-BF16.gguf", "mmproj-BF16.gguf"


def reply_of(path, family, **flags):
    """An mmproj file does not hold the limits on an image's size."""
    limits = QWEN_PIXELS if family in QWEN_FAMILIES else GEMMA4_TOKEN_LIMIT if "gemma4" in family else {}
    with Engine(model_path=str(path), mm_process_config={"image": limits}, **ENGINE_FLAGS, **flags) as engine:
        return ask(engine, prompt_for(family), IMAGES)


def mmproj_of(path, **flags):
    found = open_checkpoint(ModelArgs(model_path=str(path), **flags)).config.image_processor
    return found and found.origin


def copy(family, name, target):
    target.parent.mkdir(exist_ok=True)
    return shutil.copy(FOLDER / family / name, target)


def rewrite(family, target, fields=None, rename=lambda name: name):
    """Copies a family's mmproj file. A field set to None is left out, and so is a tensor renamed to None."""
    reader, writer = gguf.GGUFReader(FOLDER / family / MMPROJ), gguf.GGUFWriter(target, "clip")
    own = {key: field.contents() for key, field in reader.fields.items() if key.startswith("clip.")}
    for key, value in (own | (fields or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if name := rename(tensor.name):
            writer.add_tensor(name, np.array(tensor.data), raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(target)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_answer_is_that_of_the_same_checkpoint_in_safetensors(tmp_path, family):
    found, expected = reply_of(FOLDER / family, family), reply_of(write_family(tmp_path, family), family)
    assert (found["prompt_token_ids"], found["output_ids"]) == (expected["prompt_token_ids"], expected["output_ids"])
    assert [each[0] for each in answer(found)] == pytest.approx([each[0] for each in answer(expected)], abs=2e-3)


def test_an_older_file_has_its_mlp_layers_named_the_other_way_round(tmp_path):
    def swap(name):
        return name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")

    older = rewrite("idefics3", tmp_path / "older.gguf", rename=swap)
    found, expected = (reply_of(FOLDER / "idefics3", "idefics3", mmproj=each) for each in (older, None))
    assert answer(found) == answer(expected)


def test_without_its_mmproj_a_model_serves_text_and_says_what_an_image_needs(tmp_path):
    with Engine(model_path=str(copy("qwen3_vl", MODEL, tmp_path / MODEL)), **ENGINE_FLAGS) as engine:
        text_only = ask(engine, "Well?", None)
        with pytest.raises(RequestError, match=r"takes only text.*mmproj file.*--mmproj"):
            ask(engine, prompt_for("qwen3_vl"))
    with Engine(model_path=str(FOLDER / "qwen3_vl"), **ENGINE_FLAGS) as engine:
        assert answer(ask(engine, "Well?", None)) == answer(text_only)


def test_a_chat_with_an_image_is_told_of_the_missing_file_too(tmp_path):
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(IMAGES[0])}}]}
    with Server(copy("qwen3_vl", MODEL, tmp_path / MODEL), "--max-total-tokens", 256) as server:
        reply = server.post("/v1/chat/completions", {"messages": [message]})
    assert reply.status_code == 400 and "needs its mmproj file" in reply.json()["error"]["message"]


def test_the_best_file_that_fits_is_chosen(tmp_path, caplog):
    model = copy("qwen3_vl", MODEL, tmp_path / "Mill-2B-Q8_0.gguf")
    copy("qwen3_5", MMPROJ, tmp_path / "mmproj-BF16.gguf")
    assert mmproj_of(tmp_path) is None and "is for another model" in caplog.text
    for name in "mmproj-Q8_0.gguf", "mmproj-F32.gguf", "mmproj-Other-F16.gguf", "Mill-2B.mmproj-Q8_0.gguf":
        assert copy("qwen3_vl", MMPROJ, tmp_path / name) == mmproj_of(model)
    assert mmproj_of(model, mmproj=str(tmp_path / "mmproj-F32.gguf")).name == "mmproj-F32.gguf"
    assert mmproj_of(model, language_model_only=True) is None


def test_a_file_made_from_a_model_of_another_name_gets_a_warning(tmp_path, caplog):
    assert mmproj_of(FOLDER / "qwen3_vl") and not caplog.messages
    copy("qwen3_vl", MODEL, tmp_path / MODEL)
    rewrite("qwen3_vl", tmp_path / MMPROJ, {"general.name": "Other"})
    assert mmproj_of(tmp_path) and "made from 'Other'" in caplog.text


def test_one_mmproj_is_downloaded_from_the_models_repository_and_only_once(hub):  # noqa: F811
    copy("qwen3_vl", MODEL, hub.folder / "BF16" / MODEL)
    for name in "mmproj-F32.gguf", "mmproj-F16.gguf", "other/mmproj-BF16.gguf":
        copy("qwen3_vl", MMPROJ, hub.folder / name)
    name = f"org/tiny/BF16/{MODEL}"
    assert mmproj_of(name, language_model_only=True) is None
    assert mmproj_of(name).name == "mmproj-F16.gguf"
    assert [file for file in hub.sent if "mmproj" in file] == ["mmproj-F16.gguf"]
    assert mmproj_of(name, mmproj="org/tiny/mmproj-F32.gguf").name == "mmproj-F32.gguf"
    hub.error = AssertionError("a cached model needs no network")
    assert mmproj_of(name).name == "mmproj-F16.gguf"


def test_inspecting_a_model_on_the_hub_finds_its_mmproj_and_downloads_neither_file(hub):  # noqa: F811
    copy("qwen3_vl", MODEL, hub.folder / MODEL)
    copy("qwen3_vl", MMPROJ, hub.folder / "mmproj-F16.gguf")
    assert "from text and images" in report(ModelArgs(model_path=f"org/tiny/{MODEL}"))
    assert hub.sent == []


def test_a_cached_model_serves_text_if_the_hub_is_unreachable(hub, caplog):  # noqa: F811
    copy("qwen3_vl", MODEL, hub.folder / MODEL)
    assert mmproj_of(f"org/tiny/{MODEL}") is None and not caplog.messages[1:]
    hub.error = ConnectionError("no route")
    assert mmproj_of(f"org/tiny/{MODEL}") is None and "no route" in caplog.text


@pytest.mark.parametrize(
    ("fields", "rename", "cause"),
    [
        ({"clip.projector_type": "pixtral"}, str, "projector_type 'pixtral' is not supported"),
        ({"clip.projector_type": "idefics3"}, str, "is for another model"),
        ({"clip.vision.projection_dim": 40}, str, "is for another model"),
        ({"clip.has_vision_encoder": None}, str, "is not an mmproj file"),
        ({"clip.vision.feature_layer": [1]}, str, "feature_layer"),
        ({"clip.vision.block_count": 1 << 30}, str, "block_count"),
        ({"clip.vision.patch_size": 4}, str, "v.patch_embd.weight has shape"),
        ({"clip.vision.attention.head_count": 5}, str, "heads do not divide"),
        ({"clip.vision.image_std": [0.0, 1.0, 1.0]}, str, "image_std"),
        ({}, lambda name: name.replace("0.ln1", "0.ls1"), "tensor v.blk.0.ls1"),
        ({}, lambda name: None if name == "mm.2.weight" else name, "no tensor for visual.merger.linear_fc2"),
    ],
)
def test_a_named_file_is_refused_with_its_cause(tmp_path, fields, rename, cause):
    with pytest.raises(LaunchError, match=cause):
        load(FOLDER / "qwen3_vl", mmproj=rewrite("qwen3_vl", tmp_path / "edited.gguf", fields, rename))


def test_the_flag_needs_a_gguf_model_and_a_file(tiny_model):
    with pytest.raises(LaunchError, match="--mmproj is only for a GGUF model"):
        load(tiny_model, mmproj=str(FOLDER / "qwen3_vl" / MMPROJ))
    with pytest.raises(LaunchError, match="there is no file"):
        load(FOLDER / "qwen3_vl", mmproj="absent.gguf")
