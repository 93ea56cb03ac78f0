"""Receives the request body of a weight update, which holds tensors and may be as large as the model."""

import asyncio
import codecs
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Final, Self

from starlette.requests import Request

from headrace.api.http.body.receive import body_chunks
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.service.admin.named_tensors import temporary_file
from headrace.service.protocol import limits

_LENGTH_BYTES: Final = 8  # A safetensors file opens with the length of its header.
_WRITE_BYTES: Final = 1 << 20


class TensorUpload:
    """An upload that is either a safetensors file or a JSON object.

    The first bytes tell which it is. The content type is unreliable, because `curl` labels every body as a form.
    """

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        # the start of the body, which has been read ahead
        self._head = b""

    @classmethod
    async def open(cls, request: Request, weight_bytes: int) -> Self:
        limit = limits.MAX_BODY_BYTES + limits.MAX_UPLOAD_MODELS * weight_bytes
        upload = cls(body_chunks(request, limit, limits.MAX_UPLOAD_SILENCE_SECONDS))
        upload._head = await upload._read_at_least(_LENGTH_BYTES)
        if not upload._is_safetensors and not upload.is_json:
            raise InvalidRequestError("The request body is neither a safetensors file nor a JSON object.")
        return upload

    @property
    def is_json(self) -> bool:
        return not self._is_safetensors and self._head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")

    @property
    def _is_safetensors(self) -> bool:
        """Whether the body starts as a safetensors file does.

        Such a file starts with its header's length as a little-endian 64-bit integer, so bytes 4 to 7 are zero. JSON
        never contains a zero byte.
        """
        return self._head[4:_LENGTH_BYTES] == bytes(4)

    async def is_large(self) -> bool:
        """Returns whether the body has at least `_WRITE_BYTES`.

        This reads ahead to find out, because `Content-Length` may be missing or may give the compressed size.
        """
        self._head += await self._read_at_least(_WRITE_BYTES)
        return len(self._head) >= _WRITE_BYTES

    async def read(self) -> bytes:
        return await asyncio.to_thread(b"".join, [piece async for piece in self._pieces()])

    @asynccontextmanager
    async def saved(self) -> AsyncIterator[str]:
        """Writes the body to a temporary file, and yields its path. The file is deleted when the block ends."""
        try:
            file = await asyncio.to_thread(temporary_file)
            try:
                async for piece in self._pieces():
                    await asyncio.to_thread(file.write, piece)
                await asyncio.to_thread(file.flush)
                yield file.name
            finally:
                await asyncio.to_thread(file.close)
        except OSError as error:
            raise RequestError(f"The tensors cannot be saved in the temporary folder: {error.strerror}.", 507) from None

    async def _pieces(self) -> AsyncIterator[bytes]:
        piece, self._head = self._head, self._head[:_LENGTH_BYTES]
        while piece:
            yield piece
            piece = await self._read_at_least(_WRITE_BYTES)

    async def _read_at_least(self, min_bytes: int) -> bytes:
        """Returns at least `min_bytes`, or fewer at the end of the body."""
        taken = bytearray()
        async for chunk in self._chunks:
            taken += chunk
            if len(taken) >= min_bytes:
                break
        return bytes(taken)
