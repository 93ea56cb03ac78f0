"""Finds a GGUF model's files: by their path, in a folder, or on the hub."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Final

from headrace.core.errors import LaunchError
from headrace.formats.gguf.header import MAGIC
from headrace.models.source import ModelSource, locate, must_download

_SUFFIX: Final = ".gguf"
_ON_HUB: Final = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)/(?P<file>(\w[^/]*/)*[^/]+)")
_PART: Final = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!0{5})\d{5})\.gguf", re.ASCII)


def find_gguf(name: str, revision: str | None, preferred: str | None) -> Path | None:
    """Returns the model's GGUF file, or the first part of a split one, and downloads the model if needed.

    Returns None if `name` is not a GGUF model. `preferred` is a glob for the files of another format, such as
    "*.safetensors", that the caller would rather load. For a folder that has such files, the result is None even if the
    folder has a GGUF file too.
    """
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return None if preferred and any(Path(path).glob(preferred)) else _only_model(Path(path))
    if os.path.isfile(path):  # noqa: PTH113
        return _first_part(Path(path)) if path.endswith(_SUFFIX) or _has_magic(Path(path)) else None
    if not name.endswith(_SUFFIX):
        return None
    if not (on_hub := _ON_HUB.fullmatch(name)):
        raise LaunchError(f"there is no file {name!r}; name one on the hub as OWNER/REPOSITORY/FILE.gguf")
    files = _hub_files(on_hub)
    source = locate(on_hub["repo"], revision, lambda _: files)
    for file in files:
        source.fetch([file])
        if not (source.folder / file).is_file():
            raise LaunchError(f"{on_hub['repo']} has no file {file!r}")
    return source.folder / files[0]


def uncached_hub_model(name: str, revision: str | None) -> tuple[str, list[str]] | None:
    """Returns the repository and the files of the GGUF model that `find_gguf` would download, if there is one."""
    on_hub = _ON_HUB.fullmatch(name) if name.endswith(_SUFFIX) and not os.path.exists(name) else None  # noqa: PTH110
    if on_hub is None:
        return None
    files = _hub_files(on_hub)
    return (on_hub["repo"], files) if must_download(on_hub["repo"], revision, lambda _: files) else None


def hub_source(name: str, path: Path) -> ModelSource | None:
    """Returns the hub snapshot that holds `path`, which `find_gguf` gave for `name`, or None for a local model."""
    if os.path.exists(os.path.expanduser(name)) or not (on_hub := _ON_HUB.fullmatch(name)):  # noqa: PTH110, PTH111
        return None
    return ModelSource(on_hub["repo"], path.parents[on_hub["file"].count("/")], on_hub=True)


def is_mmproj(path: Path) -> bool:
    """Whether the file is named like an mmproj file, which holds a model's vision encoder."""
    return "mmproj" in path.name.lower() and path.suffix == _SUFFIX and not path.name.startswith(".")


def split_paths(path: Path) -> list[Path]:
    """Returns all parts of the split model that `path` belongs to, as llama-gguf-split names them."""
    if not (part := _PART.fullmatch(path.name)):
        return [path]
    stem, count = part["stem"], part["count"]
    return [path.with_name(f"{stem}-{index:05}-of-{count}{_SUFFIX}") for index in range(1, int(count) + 1)]


def _hub_files(on_hub: re.Match[str]) -> list[str]:
    return [str(part) for part in split_paths(Path(on_hub["file"]))]


def _first_part(path: Path) -> Path:
    # Only the folder is resolved. In the hub's cache the file is a link to a blob, and the names of the other parts
    # cannot be derived from the blob's name.
    return split_paths(path.parent.resolve() / path.name)[0]


def _only_model(folder: Path) -> Path | None:
    models = sorted({_first_part(path) for path in folder.glob(f"[!.]*{_SUFFIX}") if not is_mmproj(path)})
    if len(models) > 1:
        raise LaunchError(
            f"{folder} holds several GGUF models, such as {models[0].name} and {models[1].name}; name one"
        )
    return models[0] if models else None


def _has_magic(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False
