"""The handshake between two workers: checks the protocol version, the API key, and that their KV is compatible.

The decode worker sends `MAGIC`, and the two then exchange a `_Greeting` with a random challenge. If they have a key,
each proves it with an HMAC of both challenges. Only then do they exchange a `KvCompatibility`, so nothing about the
model is revealed to a client without the key. No error message is sent, because each worker can see the mismatch in
what it received.

The transport puts the other worker's name before each `PeerError` message, which is why the messages have no subject.
"""

import hmac
import secrets
from typing import Annotated, Final, TypeVar

import msgspec
from msgspec import Meta, Struct

from headrace.features.disaggregation.peer_messages import WeightsId
from headrace.features.disaggregation.transport.wire import WRONG_PROTOCOL, Kind, PeerError, Wire
from headrace.features.disaggregation.weights import may_connect

T = TypeVar("T")

MAGIC: Final = b"HRKV"
VERSION: Final = 3  # the version of the frames, the handshake and `peer_messages`
_MAX_BYTES: Final = 1 << 16
_MAX_SHOWN: Final = 100  # the number of characters of a differing setting that an error message shows
_KEY_FLAGS: Final = "--api-key, or else --admin-api-key"
_HEALTHY: Final = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_NOT_FOUND: Final = b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class KvCompatibility(Struct, frozen=True):
    """Everything that determines a prompt's KV."""

    traits: dict[str, str]  # the model's settings, keyed by the names that error messages show
    weights: WeightsId


class NotAWorkerError(PeerError):
    """The other end is not a Headrace worker."""


class _Greeting(Struct, frozen=True):
    """The first message. Every version of the protocol must keep these fields."""

    version: int
    keyed: bool  # whether the sender has an API key
    challenge: Annotated[bytes, Meta(min_length=32, max_length=32)]


async def client_handshake(wire: Wire, key: str | None, identity: KvCompatibility) -> None:
    """Runs the decode worker's side of the handshake."""
    await wire.write(MAGIC)
    challenges = await _greet(wire, key)
    if key:
        ours, theirs = challenges
        await _send(wire, _proof(key, b"decode", ours, theirs))
        _check_proof(await _receive(wire, bytes), _proof(key, b"prefill", ours, theirs))
    await _compare(wire, identity)


async def server_handshake(wire: Wire, key: str | None, identity: KvCompatibility) -> None:
    """Runs the prefill worker's side of the handshake, or answers an HTTP health probe.

    The decode worker must prove the key first, so that an unknown client gets no HMAC to attack offline.
    """
    magic = (await wire.read(len(MAGIC))).tobytes()
    if magic == b"GET ":
        await wire.write(_HEALTHY if (await wire.read(8)).tobytes() == b"/health " else _NOT_FOUND)
        wire.end()
        await wire.drain()
    if magic != MAGIC:
        raise NotAWorkerError(WRONG_PROTOCOL)
    challenges = await _greet(wire, key)
    if key:
        ours, theirs = challenges
        received, expected = await _receive(wire, bytes), _proof(key, b"decode", theirs, ours)
        await _send(wire, _proof(key, b"prefill", theirs, ours) if hmac.compare_digest(received, expected) else b"")
        _check_proof(received, expected)
    await _compare(wire, identity)


async def _greet(wire: Wire, key: str | None) -> tuple[bytes, bytes]:
    """Returns our challenge and theirs."""
    ours = _Greeting(VERSION, bool(key), secrets.token_bytes(32))
    await _send(wire, ours)
    theirs = await _receive(wire, _Greeting)
    if theirs.version != ours.version:
        raise PeerError(f"speaks version {theirs.version} of the transfer protocol, and this worker {ours.version}")
    if theirs.keyed != ours.keyed:
        which = "a key, and this worker has none" if theirs.keyed else "no key, and this worker has one"
        raise PeerError(f"has {which} ({_KEY_FLAGS})")
    return ours.challenge, theirs.challenge


def _proof(key: str, role: bytes, from_decode: bytes, from_prefill: bytes) -> bytes:
    return hmac.digest(key.encode(errors="surrogateescape"), role + from_decode + from_prefill, "sha256")


def _check_proof(received: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(received, expected):
        raise PeerError(f"has another key ({_KEY_FLAGS})")


async def _compare(wire: Wire, ours: KvCompatibility) -> None:
    await _send(wire, ours)
    theirs = await _receive(wire, KvCompatibility)
    for name, value in ours.traits.items():
        if (other := theirs.traits.get(name, "nothing")) != value:
            raise PeerError(f"differs in its {name}: {other[:_MAX_SHOWN]!r} there, {value[:_MAX_SHOWN]!r} here")
    if not may_connect(ours.weights, theirs.weights):
        raise PeerError("holds other weights")


async def _send(wire: Wire, value: object) -> None:
    await wire.send(Kind.HANDSHAKE, msgspec.msgpack.encode(value))


async def _receive(wire: Wire, message_type: type[T]) -> T:
    header = await wire.read_header()
    if header.kind != Kind.HANDSHAKE or header.size > _MAX_BYTES:
        raise NotAWorkerError(WRONG_PROTOCOL)
    try:
        return msgspec.msgpack.decode((await wire.read(header.size)).data, type=message_type)
    except (ValueError, RecursionError):
        raise NotAWorkerError(WRONG_PROTOCOL) from None
