"""HiCache's file format: how a KV page's key is derived, and what its file holds."""

import struct
import zlib
from hashlib import sha256
from typing import Final

VERSION: Final = 1
_MAGIC: Final = b"HEADRACE"
_HEADER: Final = struct.Struct("<8sI32sQI")  # magic, version, key, the page's length and its CRC-32
HEADER_BYTES: Final = _HEADER.size


def scope_of(provenance: bytes, adapter: bytes, salts: tuple[str, ...]) -> bytes:
    """Hashes everything that a KV page's key depends on, except its tokens and its cache group.

    `provenance` is a hash that identifies the model, and `adapter` is a hash of the LoRA weights. `salts` are the
    strings that keep requests from sharing cached prefixes.
    """
    fields = [provenance, adapter, *(salt.encode(errors="surrogatepass") for salt in salts)]
    return sha256(b"".join([struct.pack("<I", VERSION), *(sha256(field).digest() for field in fields)])).digest()


def key_of(scope: bytes, group: int, page_hash: bytes) -> bytes:
    return sha256(scope + bytes([group]) + page_hash).digest()


def header_of(key: bytes, page: bytes) -> bytes:
    """Returns the header that precedes the page in its file. A file is valid only if its header matches exactly."""
    return _HEADER.pack(_MAGIC, VERSION, key, len(page), zlib.crc32(page))
