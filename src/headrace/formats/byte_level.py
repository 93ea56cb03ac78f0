"""The alphabet of byte-level vocabularies, which spell a printable byte as itself, and the others as U+0100 onwards."""

from typing import Final

_PRINTABLE: Final = frozenset((*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)))

BYTE_OF_CHAR: Final = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))
}
