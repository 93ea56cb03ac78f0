"""Loads a checkpoint that has no safetensors from its `pytorch_model.bin`, or from the shards of that file."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from headrace.core.errors import LaunchError
from headrace.formats.torch_zip import TorchZip
from headrace.models.source import DownloadError, ModelSource, is_known_absent, list_files, open_on_hub
from headrace.models.weights.tensors import (
    SAFETENSORS_FILE,
    SAFETENSORS_INDEX,
    Safetensors,
    TensorEntry,
    TensorFile,
    read_errors,
    weight_files,
)

_BIN_FILE: Final = "pytorch_model.bin"
_BIN_INDEX: Final = "pytorch_model.bin.index.json"
_SAFETENSORS_NAMES: Final = (SAFETENSORS_FILE, SAFETENSORS_INDEX)


class BinTensors(Safetensors):
    """Presents the tensors in `torch.save`'s files as safetensors. Both store a tensor as one range of bytes."""

    def _read_entries(self, path: Path) -> Iterator[tuple[str, TensorEntry]]:
        opened = TensorFile(path)
        with read_errors(path), path.open("rb") as file:
            archive = TorchZip(file, str(path))
            for name, tensor in archive.tensors.items():
                yield name, TensorEntry(opened, tensor.dtype, tensor.shape, archive.file_offset(tensor))


def uses_bin(source: ModelSource) -> bool:
    """Returns whether the model has .bin weights and no safetensors. This downloads no weights.

    For a model on the hub, the repository's files decide, because another program may have cached the .bin file of a
    repository that has both. Only if the hub is unreachable does the cache decide.
    """
    on_disk = _names_in(source.folder)
    if not source.on_hub or _has_safetensors(on_disk) or is_bin_snapshot(source.folder):
        return _has_only_bin(on_disk)
    try:
        on_hub = list_files(source.name, source.folder.name)
    except LaunchError:
        return _has_only_bin(on_disk)
    if not _has_only_bin(on_hub):
        return False
    source.fetch_optional(rare=_SAFETENSORS_NAMES)  # records their absence, so that later launches need no network
    if _BIN_FILE not in on_hub:
        source.fetch([_BIN_INDEX])
    return True


def holds_only_bin(folder: Path) -> bool:
    return _has_only_bin(_names_in(folder))


def is_bin_snapshot(snapshot: Path) -> bool:
    """Returns whether a cached snapshot has .bin weights, and its repository is known to have no safetensors."""
    return holds_only_bin(snapshot) and all(is_known_absent(snapshot, file) for file in _SAFETENSORS_NAMES)


def bin_files(folder: Path) -> list[str]:
    """Returns the .bin files that should hold the weights, whether or not they exist yet."""
    if not (files := weight_files(folder, _BIN_FILE, _BIN_INDEX)):
        raise LaunchError(f"{folder / _BIN_INDEX} names no files")
    return files


def open_bin(source: ModelSource) -> BinTensors:
    source.fetch(files := bin_files(source.folder))
    return BinTensors(source.folder, files)


def check_bin_on_hub(source: ModelSource) -> None:
    """Refuses an unsupported .bin file before its download. Of a sharded model, only the first shard is checked."""
    file = bin_files(source.folder)[0]
    if (source.folder / file).is_file():
        return
    # A mirror of the hub may serve only whole files. The file is then checked after its download.
    with suppress(DownloadError), open_on_hub(source.name, source.folder.name, file) as (remote, _):
        TorchZip(remote, f"{source.name}/{file}")


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*")]


def _has_only_bin(files: Collection[str]) -> bool:
    return (_BIN_FILE in files or _BIN_INDEX in files) and not _has_safetensors(files)


def _has_safetensors(files: Collection[str]) -> bool:
    """A file in a subfolder belongs to another module, such as a projection, and an adapter is not the model."""
    return SAFETENSORS_INDEX in files or any(
        file.endswith(".safetensors") and "/" not in file and file != "adapter_model.safetensors" for file in files
    )
