import json
import subprocess
import sys

import huggingface_hub
import pytest
from huggingface_hub import errors

from headrace.core.errors import LaunchError
from tests.models.hub import COMMIT, refusal
from tests.support.checkpoints import SMOL
from tests.support.plans import load

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
WITHOUT_SETTINGS = ["config.json", "model.safetensors.index.json", "tokenizer.json", *SHARDS]


@pytest.mark.parametrize("revision", [None, "v2", COMMIT])
def test_only_the_needed_files_are_downloaded_and_only_once(hub, revision):
    load("org/tiny", revision=revision)
    small = ["config.json", "model.safetensors.index.json", "chat_template.jinja", "tokenizer.json"]
    assert hub.sent == small + SHARDS
    hub.error = AssertionError("a cached model needs no network")
    assert load("org/tiny", revision=revision)[1].tokenizer_folder.endswith(COMMIT)


def test_an_interrupted_download_goes_on_from_the_file_that_broke(hub):
    hub.breaks_at = SHARDS[1]
    with pytest.raises(LaunchError, match=r"connection reset$"):
        load("org/tiny")
    hub.breaks_at, hub.sent = None, []
    load("org/tiny")
    assert hub.sent == SHARDS[1:]


def cache_partially(hub, files, **published):
    """Caches only `files`, as another program might have. `published` adds JSON files to the model on the hub."""
    for stem, fields in published.items():
        (hub.folder / f"{stem}.json").write_text(json.dumps(fields))
    snapshot = hub.snapshot_download("org/tiny", None, files)
    hub.sent = []
    return snapshot


def test_the_files_that_a_partial_cache_lacks_are_fetched_once(hub):
    extra = hub.folder / "additional_chat_templates" / "tool_use.jinja"
    extra.parent.mkdir()
    extra.touch()
    cache_partially(hub, WITHOUT_SETTINGS, generation_config={"eos_token_id": 7}, tokenizer_config={})
    assert 7 in load("org/tiny")[1].model.eos_token_ids
    templates = ["additional_chat_templates/tool_use.jinja", "chat_template.jinja"]
    assert sorted(hub.sent) == [*templates, "generation_config.json", "tokenizer_config.json"]
    hub.error = AssertionError("a cached model needs no network")
    assert 7 in load("org/tiny")[1].model.eos_token_ids


def test_a_partial_cache_of_an_embedding_model_gets_its_pooling(hub):
    (hub.folder / "pool").mkdir()
    (hub.folder / "pool" / "config.json").write_text('{"pooling_mode": "mean"}')
    modules = [{"type": "sentence_transformers.Transformer"}, {"type": "sentence_transformers.Pooling", "path": "pool"}]
    cache_partially(hub, WITHOUT_SETTINGS, modules=modules, tokenizer_config={"model_max_length": 99})
    embedding = load("org/tiny", is_embedding=True)[1].model.embedding
    assert (embedding.pooling, embedding.max_tokens) == ("mean", 99)


@pytest.mark.parametrize("lacking", ["generation_config.json", "tokenizer_config.json"])
def test_a_cache_that_may_be_partial_is_refused_without_the_hub_unless_offline_mode_is_set(hub, monkeypatch, lacking):
    settings = {"generation_config.json", "tokenizer_config.json"} - {lacking}
    cache_partially(hub, [*WITHOUT_SETTINGS, *settings], generation_config={}, tokenizer_config={})
    hub.error = ConnectionError("no route")
    with pytest.raises(LaunchError, match=f"lacks {lacking}.*no route.*HF_HUB_OFFLINE"):
        load("org/tiny")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load("org/tiny")[1].tokenizer_folder.endswith(COMMIT)


def test_a_cache_with_the_usual_files_starts_without_the_hub(hub):
    settings = ["generation_config.json", "tokenizer_config.json"]
    cache_partially(hub, WITHOUT_SETTINGS + settings, generation_config={}, tokenizer_config={})
    hub.error = ConnectionError("no route")
    assert load("org/tiny")[1].tokenizer_folder.endswith(COMMIT)


def test_the_clients_own_list_of_files_says_what_is_missing_without_the_hub(hub):
    cache_partially(hub, WITHOUT_SETTINGS)
    hub.error = ConnectionError("no route")
    tree = hub.cache / "models--org--tiny" / "trees" / f"{COMMIT}.json"
    tree.parent.mkdir()
    files = {file: {"size": 1, "blob_id": "0"} for file in [*WITHOUT_SETTINGS, "chat_template.jinja"]}
    tree.write_text(json.dumps({"format_version": 1, "files": files}))
    assert load("org/tiny", skip_tokenizer_init=True)[1].model.model_type == "llama"
    with pytest.raises(LaunchError, match=r"downloading chat_template\.jinja from the hub failed: no route"):
        load("org/tiny")


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    with pytest.raises(LaunchError, match="hidden_act"):
        load("org/tiny", json_model_override_args={"hidden_act": "gelu"})
    assert not set(hub.sent) & set(SHARDS)


def test_a_hub_model_without_an_index_to_its_safetensors_is_refused(hub):
    (hub.folder / "model.safetensors.index.json").unlink()
    with pytest.raises(LaunchError, match=r"no model.safetensors.*FILE\.gguf"):
        load("org/tiny")
    assert "pytorch_model.bin" not in hub.sent


def test_a_tokenizer_from_the_hub_brings_no_weights(hub):
    _, info = load(hub.folder, tokenizer_path="org/other")
    assert "models--org--other" in info.tokenizer_folder
    assert "tokenizer.json" in hub.sent
    assert not set(hub.sent) & set(SHARDS)


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        (errors.RepositoryNotFoundError, "'org/tiny' is neither a folder nor a model"),
        (errors.GatedRepoError, "gated.*HF_TOKEN"),
        (errors.RevisionNotFoundError, "no revision 'v9'"),
    ],
)
def test_the_hubs_refusal_becomes_one_line(hub, kind, named):
    hub.error = refusal(kind)
    with pytest.raises(LaunchError, match=named):
        load("org/tiny", revision="v9")


@pytest.mark.parametrize("name", ["", "./absent", "/absent/model", "~/absent", "a/b/c", "two words", "a/" + "b" * 300])
def test_a_mistyped_folder_is_not_looked_up_on_the_hub(hub, name):
    with pytest.raises(LaunchError, match="there is no folder"):
        load(name)
    assert not hub.sent


@pytest.mark.parametrize(("file", "named"), [("model.gguf", "GGUF"), ("model.safetensors", "give a folder")])
def test_a_file_is_not_a_checkpoint(tmp_path, file, named):
    (tmp_path / file).touch()
    with pytest.raises(LaunchError, match=named):
        load(tmp_path / file)


def test_a_model_that_the_real_client_cached_loads_without_heavy_imports():
    load(SMOL, "cpu")
    script = f"import sys, tests.support.plans as plans; plans.load({SMOL!r}, 'cpu'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "headrace.runner.load" in modules
    assert not {"torch", "transformers", "ml_dtypes", "httpx2", "huggingface_hub.file_download"} & set(modules)
