"""Copies the header of a GGUF model on the hub, so that the model can be checked without downloading its weights."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, Final

from headrace.core.errors import LaunchError
from headrace.formats.gguf.header import MAX_HEADER_BYTES, GgufHeader, read_header
from headrace.models.loading.gguf.files import find_gguf, uncached_hub_model
from headrace.models.loading.mmproj.files import mmproj_among
from headrace.models.source import list_files, open_on_hub

_FIRST_BYTES: Final = 1 << 20
_MAX_ROPE_TENSOR_BYTES: Final = 1 << 16


@contextmanager
def without_weights(name: str, revision: str | None) -> Iterator[str]:
    """Yields a local path in place of the name of a GGUF file on the hub. Any other name is yielded as it is.

    If the file is still to be downloaded, the path is that of a temporary copy with zeros for weights, which has a like
    copy of the model's mmproj file beside it.
    """
    if (on_hub := uncached_hub_model(name, revision)) is None:
        # Under its hub name, a cached model would download its mmproj file.
        is_gguf_file = name.endswith(".gguf") and not Path(name).is_dir()
        yield str(find_gguf(name, revision, preferred=None)) if is_gguf_file else name
        return
    repo, files = on_hub
    with TemporaryDirectory(prefix="headrace-") as temporary:
        # A split model's mmproj file is also looked for one level up, which must not be the shared temporary folder.
        (folder := Path(temporary).resolve() / "model").mkdir()
        try:
            for file in files:
                _copy_header(repo, revision, file, folder / Path(file).name)
            with suppress(LaunchError):  # Without a usable mmproj file, a model still serves text.
                for mmproj in mmproj_among(Path(files[0]), map(Path, list_files(repo, revision or "main")))[:1]:
                    _copy_header(repo, revision, mmproj.as_posix(), folder / mmproj.name)
            yield str(folder / Path(files[0]).name)
        except LaunchError as error:  # The message should name the user's file, and not the copy.
            raise type(error)(str(error).replace(str(folder), name.rpartition("/")[0])) from None


def _copy_header(repo: str, revision: str | None, file: str, copy: Path) -> None:
    """Writes `copy` as a sparse file of the hub file's size, so its zeros take no disk space."""
    with open_on_hub(repo, revision, file) as (remote, size), copy.open("wb", buffering=0) as local:
        local.truncate(size)
        header = _copy_until_parsed(remote, local, copy, size)
        # GGUF stores some RoPE settings as small tensors, which are read together with the config.
        for name, tensor in header.tensors.items():
            if name.startswith("rope_") and (start := header.data_start + tensor.offset) < size:
                remote.seek(start)
                local.seek(start)
                local.write(remote.read(_MAX_ROPE_TENSOR_BYTES))


def _copy_until_parsed(remote: BinaryIO, local: BinaryIO, copy: Path, size: int) -> GgufHeader:
    """A header does not state its length, so this doubles the copied part until the header ends within it."""
    while True:
        data = remote.read(max(local.tell(), _FIRST_BYTES))
        local.write(data)
        is_last_try = not data or local.tell() >= min(size, MAX_HEADER_BYTES)
        try:
            header = read_header(copy)
        except LaunchError:
            if is_last_try:
                raise
        else:
            if is_last_try or header.data_start <= local.tell():
                return header
