"""`GetTokenizer`: the files from which the gateway builds its own tokenizer and chat template."""

import asyncio
import codecs
import hashlib
import io
import json
from pathlib import Path
from typing import Final
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from smg_grpc_proto.generated import common_pb2 as common

from headrace.api.grpc.rpc import Rpc
from headrace.core.errors import LaunchError, RequestError
from headrace.formats.checkpoint_json import read_optional
from headrace.formats.gguf.tokenizer import tokenizer_files
from headrace.formats.tekken import NAMED_TOKENS, convert_tekken, uses_tekken

_FILES: Final = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "generation_config.json",
)
_TEMPLATES: Final = ("chat_template.jinja", "chat_template.json")
_CHUNK_BYTES: Final = 64 << 10


class TokenizerArchive:
    """A zip of the tokenizer's files, built on the first call and then cached."""

    def __init__(self, source: str, template_override: str | None) -> None:
        self._source = Path(source)  # a folder, or a GGUF file
        self._template_override = template_override
        self._lock = asyncio.Lock()
        self._chunks: list[common.GetTokenizerChunk] = []

    async def send(self, rpc: Rpc, _: common.GetTokenizerRequest) -> None:
        rpc.service.check_has_text("GetTokenizer")
        async with self._lock:
            self._chunks = self._chunks or await asyncio.to_thread(self._make_chunks)
        for chunk in self._chunks:
            await rpc.write(chunk)

    def _make_chunks(self) -> list[common.GetTokenizerChunk]:
        try:
            archive = _zip(self._files())
        except FileNotFoundError as error:
            raise RequestError(f"The server has no {Path(error.filename).name} to send.", 404) from None
        except LaunchError as error:
            raise RequestError(str(error), 404) from None
        starts = range(0, len(archive), _CHUNK_BYTES)
        chunks = [common.GetTokenizerChunk(data=archive[start : start + _CHUNK_BYTES]) for start in starts]
        chunks[-1].sha256 = hashlib.sha256(archive).hexdigest()
        return chunks

    def _files(self) -> dict[str, bytes]:
        if self._source.is_file():
            files = tokenizer_files(self._source)
        else:
            names = _FILES if self._template_override else _FILES + _TEMPLATES
            paths = (self._source / name for name in names)
            files = {path.name: path.read_bytes() for path in paths if path.is_file()}
            if uses_tekken(self._source):
                files["tokenizer.json"] = convert_tekken(self._source)
                config = NAMED_TOKENS | read_optional(self._source / "tokenizer_config.json")
                files["tokenizer_config.json"] = json.dumps(config).encode()
            if "tokenizer.json" not in files:
                raise RequestError("The server has no tokenizer.json to send.", 404)
        if self._template_override:
            override = Path(self._template_override)
            files["chat_template.json" if override.suffix == ".json" else "chat_template.jinja"] = override.read_bytes()
        return files


def _zip(files: dict[str, bytes]) -> bytes:
    """Returns a zip archive of the files.

    The archive records no modification times, so workers with the same files report the same SHA-256 to the gateway.
    """
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(ZipInfo(name), content.removeprefix(codecs.BOM_UTF8), ZIP_DEFLATED)
    return buffer.getvalue()
