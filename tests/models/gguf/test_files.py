import shutil

import pytest

from headrace.core.errors import LaunchError
from tests.models.gguf.samples import FOLDER, sample
from tests.support.checkpoints import random_weights, write_checkpoint
from tests.support.plans import load

PARTS = sorted(FOLDER.glob("biased-llama-*"))


def family(name, **args):
    return load(name, **args)[1].model.model_type


def test_a_folder_with_one_model_loads_it_whole_or_split(tmp_path):
    for part in PARTS:
        shutil.copy(part, tmp_path)
    (tmp_path / "._what-macos-leaves.gguf").touch()
    assert load(tmp_path)[1].tokenizer_folder == str(tmp_path / PARTS[0].name)
    shutil.copy(sample("qwen2"), tmp_path)
    with pytest.raises(LaunchError, match=r"several GGUF models.*qwen2\.gguf; name one"):
        load(tmp_path)


def test_any_part_leads_to_the_others_and_a_missing_one_is_named(tmp_path):
    assert family(PARTS[1]) == "llama"
    with pytest.raises(LaunchError, match=f"cannot read .*{PARTS[1].name}"):
        load(shutil.copy(PARTS[0], tmp_path))


def test_a_file_is_known_without_its_suffix(tmp_path):
    assert family(shutil.copy(sample("qwen2"), tmp_path / "sha256-0123")) == "qwen2"


def test_safetensors_come_first_unless_the_format_is_given(tmp_path, config):
    write_checkpoint(tmp_path, config, random_weights(config))
    with pytest.raises(LaunchError, match=r"--load-format gguf: .* is not a GGUF file"):
        load(tmp_path, load_format="gguf")
    path = shutil.copy(sample("qwen2"), tmp_path)
    assert (family(tmp_path), family(tmp_path, load_format="gguf")) == ("llama", "qwen2")
    with pytest.raises(LaunchError, match="give a folder"):
        load(path, load_format="safetensors")


def test_random_weights_take_a_files_shape():
    model = load(sample("qwen3"), load_format="dummy")[1].model
    assert (model.model_type, model.dtype) == ("qwen3", "bfloat16")


def test_another_tokenizer_stands_in_for_an_unsupported_one(edited, tiny_model):
    path = edited({"tokenizer.ggml.model": "rwkv"})
    for other in (tiny_model, str(sample("qwen2"))):
        assert load(path, tokenizer_path=other)[1].tokenizer_folder == other


def test_only_the_named_model_is_downloaded_and_only_once(hub):
    for path in FOLDER.glob("*.gguf"):
        shutil.copy(path, hub.folder)
    load(f"org/tiny/{PARTS[0].name}")
    assert [file for file in hub.sent if file.endswith((".gguf", ".safetensors"))] == [part.name for part in PARTS]
    with pytest.raises(LaunchError, match=r"org/tiny has no file 'absent\.gguf'"):
        load("org/tiny/absent.gguf")
    hub.error = AssertionError("a cached model needs no network")
    assert family(f"org/tiny/{PARTS[0].name}") == "llama"


@pytest.mark.parametrize("name", ["absent.gguf", "models/absent.gguf", "/a/b/absent.gguf", "org/tiny/../up.gguf"])
def test_a_mistyped_file_is_not_looked_up_on_the_hub(hub, name):
    with pytest.raises(LaunchError, match="there is no file"):
        load(name)
    assert not hub.sent
