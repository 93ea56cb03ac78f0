"""What two workers settle before any request: the protocol, the key, and that one's KV is of use to the other.

Each side learns the cause of a refusal from what the other sent. Nothing is told of the model until the key is proved.
"""

import hmac
import secrets
from typing import Annotated, Final, TypeVar

import msgspec
from msgspec import Meta, Struct

from headrace.features.disaggregation.peer_messages import WeightsId
from headrace.features.disaggregation.transport.wire import FOREIGN, Kind, LinkError, Wire
from headrace.features.disaggregation.weights import are_related

T = TypeVar("T")

MAGIC: Final = b"HRKV"
VERSION: Final = 2
_MAX_BYTES: Final = 1 << 16
_MAX_SHOWN: Final = 100
_KEY_FLAGS: Final = "--api-key, or else --admin-api-key"
_HEALTHY: Final = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_NOT_FOUND: Final = b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Identity(Struct, frozen=True):
    """What determines a prompt's KV."""

    traits: dict[str, str]
    weights: WeightsId


class StrangerError(LinkError):
    """The other end is no Headrace worker."""


class _Greeting(Struct, frozen=True):
    """Every version of the protocol must begin with these."""

    version: int
    keyed: bool
    challenge: Annotated[bytes, Meta(min_length=32, max_length=32)]


async def introduce(wire: Wire, key: str | None, identity: Identity) -> None:
    """The decode worker's side."""
    await wire.write(MAGIC)
    challenges = await _greet(wire, key)
    if key:
        ours, theirs = challenges
        await _say(wire, _proof(key, b"decode", ours, theirs))
        _check_proof(await _hear(wire, bytes), _proof(key, b"prefill", ours, theirs))
    await _compare(wire, identity)


async def welcome(wire: Wire, key: str | None, identity: Identity) -> None:
    """The prefill worker's side. It proves the key only to one who has, so a stranger gets nothing to guess at."""
    opening = (await wire.read(len(MAGIC))).tobytes()
    if opening == b"GET ":
        await wire.write(_HEALTHY if (await wire.read(8)).tobytes() == b"/health " else _NOT_FOUND)
        wire.end()
        await wire.drain()
    if opening != MAGIC:
        raise StrangerError(FOREIGN)
    challenges = await _greet(wire, key)
    if key:
        ours, theirs = challenges
        heard, expected = await _hear(wire, bytes), _proof(key, b"decode", theirs, ours)
        await _say(wire, _proof(key, b"prefill", theirs, ours) if hmac.compare_digest(heard, expected) else b"")
        _check_proof(heard, expected)
    await _compare(wire, identity)


async def _greet(wire: Wire, key: str | None) -> tuple[bytes, bytes]:
    """Returns our challenge and theirs."""
    ours = _Greeting(VERSION, bool(key), secrets.token_bytes(32))
    await _say(wire, ours)
    theirs = await _hear(wire, _Greeting)
    if theirs.version != ours.version:
        raise LinkError(f"speaks version {theirs.version} of the transfer protocol, and this worker {ours.version}")
    if theirs.keyed != ours.keyed:
        which = "a key, and this worker has none" if theirs.keyed else "no key, and this worker has one"
        raise LinkError(f"has {which} ({_KEY_FLAGS})")
    return ours.challenge, theirs.challenge


def _proof(key: str, role: bytes, from_decode: bytes, from_prefill: bytes) -> bytes:
    return hmac.digest(key.encode(errors="surrogateescape"), role + from_decode + from_prefill, "sha256")


def _check_proof(heard: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(heard, expected):
        raise LinkError(f"has another key ({_KEY_FLAGS})")


async def _compare(wire: Wire, ours: Identity) -> None:
    await _say(wire, ours)
    theirs = await _hear(wire, Identity)
    for name, value in ours.traits.items():
        if (other := theirs.traits.get(name, "nothing")) != value:
            raise LinkError(f"differs in its {name}: {other[:_MAX_SHOWN]!r} there, {value[:_MAX_SHOWN]!r} here")
    if not are_related(ours.weights, theirs.weights):
        raise LinkError("holds other weights")


async def _say(wire: Wire, value: object) -> None:
    await wire.send(Kind.HANDSHAKE, msgspec.msgpack.encode(value))


async def _hear(wire: Wire, kind: type[T]) -> T:
    header = await wire.read_header()
    if header.kind != Kind.HANDSHAKE or header.size > _MAX_BYTES:
        raise StrangerError(FOREIGN)
    try:
        return msgspec.msgpack.decode((await wire.read(header.size)).data, type=kind)
    except (ValueError, RecursionError):
        raise StrangerError(FOREIGN) from None
