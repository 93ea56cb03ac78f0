"""Copies the header of a GGUF model on the hub, so that the model can be checked without downloading its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, Final

from headrace.core.errors import LaunchError
from headrace.formats.gguf.header import MAX_HEADER_BYTES, GgufHeader, read_header
from headrace.models.loading.gguf.files import uncached_hub_model
from headrace.models.source import open_on_hub

_FIRST_BYTES: Final = 1 << 20
_MAX_ROPE_TENSOR_BYTES: Final = 1 << 16


@contextmanager
def without_weights(name: str, revision: str | None) -> Iterator[str]:
    """Yields the path of a temporary copy that has zeros for weights, if `name` is a GGUF model still to download.

    Any other name is yielded as it is.
    """
    if (on_hub := uncached_hub_model(name, revision)) is None:
        yield name
        return
    repo, files = on_hub
    with TemporaryDirectory(prefix="headrace-") as folder:
        copies = [Path(folder).resolve() / Path(file).name for file in files]
        try:
            for file, copy in zip(files, copies, strict=True):
                _copy_header(repo, revision, file, copy)
            yield str(copies[0])
        except LaunchError as error:  # The message should name the user's file, and not the copy.
            raise LaunchError(str(error).replace(str(copies[0].parent), name.rpartition("/")[0])) from None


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
