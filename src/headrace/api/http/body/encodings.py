"""Decompresses a body that has a `Content-Encoding`, a small piece at a time."""

import asyncio
import sys
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Final, Protocol

from headrace.core.errors import RequestError
from headrace.service.protocol.parsing import MalformedRequestError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_INPUT_BYTES: Final = 1 << 14
_OUTPUT_BYTES: Final = 1 << 18


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, /, max_length: int) -> bytes: ...


def _gzip(first_byte: int) -> _Decompressor:
    return zlib.decompressobj(16 + zlib.MAX_WBITS)


def _deflate(first_byte: int) -> _Decompressor:
    """Returns a decompressor for `deflate`, with or without a zlib header as the body's first byte shows.

    HTTP requires the header, but some clients leave it out.
    """
    return zlib.decompressobj(zlib.MAX_WBITS if first_byte & 0x0F == zlib.DEFLATED else -zlib.MAX_WBITS)


def _zstd(first_byte: int) -> _Decompressor:
    return zstd.ZstdDecompressor()


_DECOMPRESSORS: Final[dict[str, Callable[[int], _Decompressor]]] = {
    "gzip": _gzip,
    "x-gzip": _gzip,
    "deflate": _deflate,
    "zstd": _zstd,
}
ACCEPTED: Final = "gzip, deflate, zstd"


def encoding_of(header_values: list[str]) -> str | None:
    names = [name.strip().lower() for value in header_values for name in value.split(",")]
    encoding = ", ".join(name for name in names if name not in ("", "identity"))
    if encoding and encoding not in _DECOMPRESSORS:
        raise RequestError(f"The Content-Encoding {encoding[:80]!r} is not supported. Use one of {ACCEPTED}.", 415)
    return encoding or None


async def decompressed(chunks: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    """Yields the decompressed body in pieces, and lets the event loop run after each.

    A body may hold several gzip members or zstd frames.
    """
    decompressor = None
    async for chunk in chunks:
        for start in range(0, len(chunk), _INPUT_BYTES):
            data = chunk[start : start + _INPUT_BYTES]
            while data:
                if decompressor is None or decompressor.eof:
                    decompressor = _DECOMPRESSORS[encoding](data[0])
                for piece in _pieces(decompressor, data, encoding):
                    yield piece
                    await asyncio.sleep(0)
                data = decompressor.unused_data
    if decompressor is not None and not decompressor.eof:
        raise MalformedRequestError(f"The request body is not valid {encoding}: it ends too early.")


def _pieces(decompressor: _Decompressor, data: bytes, encoding: str) -> Iterator[bytes]:
    """Feeds `data` to the decompressor, and yields the output in pieces of at most `_OUTPUT_BYTES`."""
    while True:
        try:
            piece = decompressor.decompress(data, _OUTPUT_BYTES)
        except (zlib.error, zstd.ZstdError) as error:
            raise MalformedRequestError(f"The request body is not valid {encoding}: {error}.") from None
        yield piece
        # zlib returns the input that it has not consumed, while zstd buffers it internally.
        data = getattr(decompressor, "unconsumed_tail", b"")
        if decompressor.eof or (len(piece) < _OUTPUT_BYTES and not data):
            return
