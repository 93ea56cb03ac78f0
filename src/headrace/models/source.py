"""Finds a model's files: in a folder, in the Hugging Face cache, or else on the hub."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO, Final, cast

from msgspec import Struct

from headrace.core.errors import LaunchError

logger = logging.getLogger(__name__)

_HUB_ID: Final = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)

_TEKKEN_FILE: Final = "tekken.json"
_EXTRA_TEMPLATES: Final = "additional_chat_templates/*.jinja"
_RARE_TOKENIZER_FILES: Final = ("config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json")

# The first download fetches these small files together. Another program may have cached only part of a model, so code
# that reads one of them must still call `fetch_optional`.
_METADATA: Final = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "model.safetensors.index.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    _EXTRA_TEMPLATES,
)


class DownloadError(LaunchError):
    """A transfer from the hub failed, which says nothing about the model."""


class ModelSource(Struct, frozen=True):
    """A model's folder, which is either local or a snapshot in the Hugging Face cache.

    A snapshot's files are downloaded as they are needed. The small files come first, so that an unsupported model is
    rejected before its weights download.
    """

    name: str
    folder: Path
    on_hub: bool = False

    def fetch(self, files: Sequence[str]) -> None:
        """Downloads those of `files` that the hub has and the folder lacks."""
        if not self.on_hub:
            return
        for file in _missing(self.folder, files):
            logger.info("Downloading %s from %s", file, self.name)
            _download_file(self.name, self.folder.name, file)  # a snapshot's folder is named after its commit

    def fetch_optional(self, usual: Sequence[str] = (), rare: Sequence[str] = (), pattern: str = "") -> None:
        """Downloads files that a model may lack, and remembers which it lacks, so that later launches need no network.

        `usual` and `rare` differ only when a file is not cached and the hub is unreachable. Most models have the
        `usual` files and give wrong output without them, so this raises `LaunchError`, unless HF_HUB_OFFLINE says to
        trust the cache. A `rare` file is assumed not to exist.

        Whenever the repository's files have to be listed, those that match the glob `pattern` are downloaded too.
        """
        no_exist_dir = _no_exist_dir(self.folder)
        unknown = _missing(no_exist_dir, _missing(self.folder, [*usual, *rare])) if self.on_hub else []
        if not unknown:
            return
        try:
            repo_files = list_files(self.name, self.folder.name)
        except LaunchError as error:
            if (needed := [file for file in unknown if file in usual]) and not _is_offline():
                raise LaunchError(
                    f"the cached copy of {self.name} lacks {' and '.join(needed)}, and the hub is unreachable "
                    f"({_cause(error)}); if the model has no such file, set HF_HUB_OFFLINE=1"
                ) from error
            logger.info("Assuming that %s has no %s, since the hub is unreachable", self.name, " or ".join(unknown))
            return
        self.fetch([file for file in repo_files if file in unknown or fnmatchcase(file, pattern)])
        with suppress(OSError):  # the cache may be read-only
            no_exist_dir.mkdir(parents=True, exist_ok=True)
            for file in set(unknown).difference(repo_files):
                (no_exist_dir / file).touch()


def locate(name: str, revision: str | None, needed: Callable[[Path], Sequence[str]]) -> ModelSource:
    """Finds a model. A cached snapshot is used without network access if it has every file that `needed` returns."""
    # Unlike pathlib, os.path does not treat "" as ".", and does not raise on an invalid name.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return ModelSource(name, Path(path).resolve())
    if os.path.isfile(path):  # noqa: PTH113
        raise LaunchError(f"cannot load {name!r}: it is a file; give a folder with config.json and the weights")
    if not _HUB_ID.fullmatch(name):
        raise LaunchError(f"there is no folder {name!r}")
    snapshot = _cached_snapshot(name, revision or "main")
    if not snapshot.is_dir() or _missing(snapshot, needed(snapshot)):
        snapshot = _download_metadata(name, revision)
    return ModelSource(name, snapshot, on_hub=True)


def must_download(name: str, revision: str | None, needed: Callable[[Path], Sequence[str]]) -> bool:
    """Returns whether `name` is a hub id whose cached snapshot lacks a file that `needed` returns."""
    if not _HUB_ID.fullmatch(name) or Path(name).exists():
        return False
    snapshot = _cached_snapshot(name, revision or "main")
    return bool(_missing(snapshot, needed(snapshot)))


def is_known_absent(snapshot: Path, file: str) -> bool:
    """Returns whether the cache records that the hub lacks this file. This makes no network call."""
    return (_no_exist_dir(snapshot) / file).is_file()


@contextmanager
def open_on_hub(repo: str, revision: str | None, file: str) -> Iterator[tuple[BinaryIO, int]]:
    """Yields a hub file and its size. Only the parts of the file that are read are downloaded."""
    from huggingface_hub import HfFileSystem

    with _hub_errors(repo, revision, file):
        try:
            remote = HfFileSystem().open(f"{repo}/{file}", "rb", revision=revision, cache_type="none")
        except FileNotFoundError as error:
            # The file system reports a missing repository or revision in this way too, with the hub's error as cause.
            raise error.__cause__ or LaunchError(f"{repo} has no file {file!r}") from None
        with remote:
            yield cast(BinaryIO, remote), remote.size


def tokenizer_folder(name: str, revision: str | None) -> Path:
    source = locate(name, revision, _tokenizer_files)
    source.fetch_optional(["tokenizer_config.json"], _RARE_TOKENIZER_FILES, _EXTRA_TEMPLATES)
    source.fetch(_tokenizer_files(source.folder))
    if _missing(source.folder, _tokenizer_files(source.folder)):
        source.fetch([_TEKKEN_FILE])
    return source.folder


def _tokenizer_files(folder: Path) -> list[str]:
    """Returns the file that holds the vocabulary. Some of Mistral's models have only their own format."""
    return [_TEKKEN_FILE if (folder / _TEKKEN_FILE).is_file() else "tokenizer.json"]


def _missing(folder: Path, files: Sequence[str]) -> list[str]:
    return [file for file in files if not (folder / file).is_file()]


def _no_exist_dir(snapshot: Path) -> Path:
    """An empty file in this folder marks a file that the hub lacks. The hub's own client uses the same markers."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name


def _cached_snapshot(repo: str, revision: str) -> Path:
    # The cache's layout is a documented format. The hub's own look-up would import an HTTP client,
    # at a cost of 0.2 s and 20 MiB on every start.
    from huggingface_hub.constants import HF_HUB_CACHE

    repo_dir = Path(HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    ref = repo_dir / "refs" / revision
    return repo_dir / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)


def _download_metadata(repo: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with _hub_errors(repo, revision), disable_progress_bars():
        return Path(snapshot_download(repo, revision=revision, allow_patterns=list(_METADATA)))


def list_files(repo: str, commit: str) -> list[str]:
    """Lists a repository's files, from the hub client's cached listing if there is one."""
    from huggingface_hub import errors, get_cached_repo_tree, list_repo_files

    with suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(repo, revision=commit)]
    with _hub_errors(repo, commit):
        return list_repo_files(repo, revision=commit)


def _is_offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()


def _cause(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__


def _download_file(repo: str, commit: str, file: str) -> None:
    from huggingface_hub import errors, hf_hub_download

    # A missing file is reported by the code that reads it, as for a local folder.
    with _hub_errors(repo, commit, file), suppress(errors.RemoteEntryNotFoundError):
        hf_hub_download(repo, file, revision=commit)


@contextmanager
def _hub_errors(repo: str, revision: str | None, wanted: str = "it") -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except LaunchError:
        raise
    except errors.GatedRepoError as error:
        raise LaunchError(f"{repo} is gated: request access on its Hugging Face page, then set HF_TOKEN") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise LaunchError(
            f"{repo!r} is neither a folder nor a model on the Hugging Face hub (a private model needs HF_TOKEN)"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise LaunchError(f"{repo} has no revision {revision!r}") from error
    except Exception as error:  # network, disk and hub errors have no narrower base class
        raise DownloadError(
            f"{repo!r} is not a folder, and downloading {wanted} from the hub failed: {_cause(error)}"
        ) from error
