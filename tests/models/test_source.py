import shutil
import subprocess
import sys

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import errors

from headrace.core.errors import LaunchError
from tests.support.checkpoints import SMOL, random_weights, write_checkpoint
from tests.support.plans import load

COMMIT = "c0ffee" + "0" * 34
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


class Hub:
    """Serves one folder under any id, into a cache with the real one's layout."""

    def __init__(self, folder, cache):
        self.folder, self.cache = folder, cache
        self.sent = []
        self.error = None
        self.breaks_at = None

    def snapshot_download(self, repo, revision, allow_patterns):
        if self.error:
            raise self.error
        home = self.cache / f"models--{repo.replace('/', '--')}"
        snapshot = home / "snapshots" / COMMIT
        for folder in (snapshot, home / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        if revision != COMMIT:
            (home / "refs" / (revision or "main")).write_text(COMMIT)
        for file in allow_patterns:
            if file == self.breaks_at:
                raise ConnectionResetError("connection reset\nby peer")
            if (self.folder / file).exists() and not (snapshot / file).exists():
                shutil.copy(self.folder / file, snapshot)
                self.sent.append(file)
        return str(snapshot)

    def hf_hub_download(self, repo, file, revision):
        if not (self.folder / file).exists():
            raise refusal(errors.RemoteEntryNotFoundError)
        self.snapshot_download(repo, revision, [file])


def refusal(kind):
    return kind("404\n\nat length", response=httpx2.Response(404, request=httpx2.Request("GET", "/")))


@pytest.fixture
def hub(tmp_path, config, monkeypatch):
    folder = write_checkpoint(tmp_path / "hub", config, random_weights(config), shards=2)
    for file in ("tokenizer.json", "chat_template.jinja", "pytorch_model.bin", "modeling.py"):
        (folder / file).touch()
    hub = Hub(folder, tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    return hub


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


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    with pytest.raises(LaunchError, match="hidden_act"):
        load("org/tiny", json_model_override_args={"hidden_act": "gelu"})
    assert not set(hub.sent) & set(SHARDS)


def test_a_hub_model_without_safetensors_is_refused(hub):
    (hub.folder / "model.safetensors.index.json").unlink()
    with pytest.raises(LaunchError, match=r"no model.safetensors.*\.bin weights.*FILE\.gguf"):
        load("org/tiny")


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
def test_a_mistyped_folder_is_not_sought_on_the_hub(hub, name):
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
