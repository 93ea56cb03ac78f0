"""Finds the mmproj files that may belong to a GGUF model: beside it, or in its repository on the hub."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Final

from headrace.models.loading.gguf.files import is_mmproj, split_paths
from headrace.models.source import ModelSource, list_files

# A vision encoder is held in 16 bits whatever its file's type, so these types give the best results for their size.
_BEST_TYPES: Final = ("bf16", "f16", "f32")


def mmproj_beside(model: Path) -> list[Path]:
    """Returns the mmproj files in the model's folder, the most likely first.

    Publishers give each split model a folder of its own, so for such a model the folder above is searched too.
    """
    folders = model.parents[: 2 if len(split_paths(model)) > 1 else 1]
    return _ranked(model, (path for folder in folders for path in folder.glob("*.gguf") if is_mmproj(path)))


def mmproj_on_hub(source: ModelSource, model: Path) -> list[Path]:
    """Like `mmproj_beside`, for a model in the hub's cache. If none is cached, it downloads the most likely one."""
    relative = model.relative_to(source.folder)
    cached = mmproj_among(relative, (path.relative_to(source.folder) for path in source.folder.rglob("*.gguf")))
    if not cached:
        cached = mmproj_among(relative, map(Path, list_files(source.name, source.folder.name)))[:1]
        source.fetch([path.as_posix() for path in cached])
    return [source.folder / path for path in cached]


def mmproj_among(model: Path, repo_files: Iterable[Path]) -> list[Path]:
    """Returns a repository's mmproj files that lie in the model's folder or above it, the most likely first."""
    return _ranked(model, (path for path in repo_files if is_mmproj(path) and path.parent in model.parents))


def _ranked(model: Path, paths: Iterable[Path]) -> list[Path]:
    """Sorts by the nearest folder, then the most words in common with the model's name, then the best type."""

    def rank(path: Path) -> tuple[int, int, int, Path]:
        words = _words(path)
        type_rank = next((index for index, name in enumerate(_BEST_TYPES) if name in words), len(_BEST_TYPES))
        return -len(path.parts), -len(_name_words(path) & _name_words(model)), type_rank, path

    return sorted(paths, key=rank)


def _words(path: Path) -> set[str]:
    return set(re.split(r"[-.]", path.stem.lower()))


def _name_words(path: Path) -> set[str]:
    """The words of a file's name, without its tensor type, such as Q8_0."""
    return {word for word in _words(path) if not re.fullmatch(r"b?f\d+|i?q\d_.*", word)}
