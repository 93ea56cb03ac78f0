"""Finds a model's files: in a folder, in the Hugging Face cache, or else on the hub."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

from msgspec import Struct

from headrace.core.errors import LaunchError

logger = logging.getLogger(__name__)

_HUB_ID: Final = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)

# Small, and mostly optional. They are downloaded first, so a cache that holds the large files holds these too.
_METADATA: Final = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


class Source(Struct, frozen=True):
    """A folder whose small files are in place, so that a model can be refused before its weights are downloaded."""

    name: str
    folder: Path
    on_hub: bool = False

    def fetch(self, files: Sequence[str]) -> None:
        """Download those of `files` that the hub has and the folder lacks."""
        for file in _missing(self.folder, files) if self.on_hub else ():
            logger.info("Downloading %s from %s", file, self.name)
            _download_file(self.name, self.folder.name, file)  # a snapshot is named after its commit

    def fetch_optional(self, files: Sequence[str]) -> None:
        """As `fetch`, but a file that the hub lacks is asked for only once, and a hub out of reach is no error."""
        absent = self.folder.parent.parent / ".no_exist" / self.folder.name  # where the hub's client notes them too
        unknown = _missing(absent, _missing(self.folder, files)) if self.on_hub else []
        if not unknown:
            return
        try:
            listed = _list_files(self.name, self.folder.name)
        except LaunchError as error:
            logger.warning("Going on without %s, which the model may have: %s", " and ".join(unknown), error)
            return
        self.fetch([file for file in unknown if file in listed])
        with suppress(OSError):  # the cache may be read-only
            absent.mkdir(parents=True, exist_ok=True)
            for file in set(unknown).difference(listed):
                (absent / file).touch()


def locate(name: str, revision: str | None, needed: Callable[[Path], Sequence[str]]) -> Source:
    """`needed` lists what a cached snapshot must hold for the network to be left alone."""
    # Unlike pathlib, os.path takes neither "" for "." nor an unusable name for an exception.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return Source(name, Path(path).resolve())
    if os.path.isfile(path):  # noqa: PTH113
        raise LaunchError(f"cannot load {name!r}: it is a file; give a folder with config.json and safetensors weights")
    if not _HUB_ID.fullmatch(name):
        raise LaunchError(f"there is no folder {name!r}")
    snapshot = _cached_snapshot(name, revision or "main")
    if not snapshot.is_dir() or _missing(snapshot, needed(snapshot)):
        snapshot = _download_metadata(name, revision)
    return Source(name, snapshot, on_hub=True)


def tokenizer_folder(name: str, revision: str | None) -> Path:
    files = ["tokenizer.json"]
    source = locate(name, revision, lambda _: files)
    source.fetch(files)
    return source.folder


def _missing(folder: Path, files: Sequence[str]) -> list[str]:
    return [file for file in files if not (folder / file).is_file()]


def _cached_snapshot(repo: str, revision: str) -> Path:
    # The cache's layout is a documented format. The hub's own look-up would import an HTTP client,
    # at a cost of 0.2 s and 20 MiB on every start.
    from huggingface_hub.constants import HF_HUB_CACHE

    home = Path(HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    ref = home / "refs" / revision
    return home / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)


def _download_metadata(repo: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with _reaching_hub(repo, revision), disable_progress_bars():
        return Path(snapshot_download(repo, revision=revision, allow_patterns=list(_METADATA)))


def _list_files(repo: str, commit: str) -> list[str]:
    from huggingface_hub import list_repo_files

    with _reaching_hub(repo, commit):
        return list_repo_files(repo, revision=commit)


def _download_file(repo: str, commit: str, file: str) -> None:
    from huggingface_hub import errors, hf_hub_download

    # Whoever reads the file explains its absence, as for a folder.
    with _reaching_hub(repo, commit), suppress(errors.RemoteEntryNotFoundError):
        hf_hub_download(repo, file, revision=commit)


@contextmanager
def _reaching_hub(repo: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise LaunchError(f"{repo} is gated: request access on its Hugging Face page, then set HF_TOKEN") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise LaunchError(
            f"{repo!r} is neither a folder nor a model on the Hugging Face hub (a private model needs HF_TOKEN)"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise LaunchError(f"{repo} has no revision {revision!r}") from error
    except Exception as error:  # the network, the disk and the hub's transports share no narrower base
        cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        raise LaunchError(f"{repo!r} is not a folder, and downloading it from the hub failed: {cause}") from error
