"""Restricts the addresses that a decode worker may connect to."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Any, Final

from headrace.core.errors import LaunchError
from headrace.features.disaggregation.transport.wire import PeerError

Address = IPv4Address | IPv6Address

_PRIVATE_NETWORKS: Final = [
    *map(ip_network, ["127.0.0.0/8", "::1"]),
    # Connecting to an unspecified address reaches this machine, and a gateway may send one as `bootstrap_host`.
    *map(ip_network, ["0.0.0.0", "::"]),
    *map(ip_network, ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"]),
]
# Cloud metadata services hand out credentials, so they are refused by default. Most have a link-local address, which is
# outside the networks above. Alibaba, AWS, Google and Oracle also use these addresses inside them.
_METADATA_NETWORKS: Final = [
    *map(ip_network, ["100.100.100.200", "fd00:ec2::/32", "fd20:ce::254", "fd00:c1::a9fe:a9fe"])
]


class PeerAllowlist:
    """Connects only to the hosts in `--disaggregation-peers`, or by default to loopback and private networks.

    Clients choose `bootstrap_host`, and a name may resolve differently each time. The name is therefore resolved once,
    and the same address is both checked and connected to.
    """

    def __init__(self, allowed: Sequence[str] = ()) -> None:
        self._networks: list[IPv4Network | IPv6Network] = []
        self._names: list[str] = []
        self._has_list = bool(allowed)
        for entry in allowed:
            try:
                self._networks.append(ip_network(entry, strict=False))
            except ValueError:
                if not entry or set(entry) & set(":/, "):
                    advice = "give hosts, addresses or networks such as 10.0.0.0/8, without ports"
                    raise LaunchError(f"--disaggregation-peers cannot use {entry!r}: {advice}") from None
                self._names.append(entry)

    async def connect(self, host: str, port: int) -> socket.socket:
        """Returns a socket to the first of the host's addresses that is allowed and answers, or raises `PeerError`."""
        if not 0 < port < 1 << 16:
            raise PeerError("cannot be reached (there is no such port)", 400)
        unlisted = "is not among --disaggregation-peers"
        failure = PeerError(unlisted if self._has_list else f"is on no private network, and {unlisted}", 403)
        allowed_addresses = {
            _parse_address(address[0]) for name in self._names for _, address in await _resolve(name, 0)
        }
        if not (found := await _resolve(host.strip("[]"), port)):
            raise PeerError("cannot be found by that name")
        for family, address in found:
            if not self._allows(_parse_address(address[0]), allowed_addresses):
                continue
            try:
                return await _connect(family, address)
            except OSError as error:
                reason = "nothing listens there" if isinstance(error, ConnectionRefusedError) else error.strerror
                failure = PeerError(f"cannot be reached ({reason})")
        raise failure

    def _allows(self, address: Address, allowed_addresses: set[Address]) -> bool:
        if self._has_list:
            return address in allowed_addresses or _is_in(address, self._networks)
        return _is_in(address, _PRIVATE_NETWORKS) and not _is_in(address, _METADATA_NETWORKS)


def _parse_address(text: str) -> Address:
    """Parses an address. An IPv4-mapped IPv6 address reaches the IPv4 host, so it is returned as IPv4."""
    address = ip_address(text)
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _is_in(address: Address, networks: Sequence[IPv4Network | IPv6Network]) -> bool:
    return any(address in network for network in networks)


async def _resolve(host: str, port: int) -> list[tuple[socket.AddressFamily, tuple[Any, ...]]]:
    """Resolves a host without caching, because a replaced worker keeps its name but not its address."""
    found: Sequence[tuple[socket.AddressFamily, Any, Any, Any, tuple[Any, ...]]] = ()
    # A numeric address needs no thread, so slow DNS lookups cannot delay it.
    with suppress(OSError, ValueError):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    with suppress(OSError, ValueError):
        found = found or await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [(family, address) for family, *_, address in found]


async def _connect(family: socket.AddressFamily, address: tuple[Any, ...]) -> socket.socket:
    sock = socket.socket(family)
    try:
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, address)
    except BaseException:
        sock.close()
        raise
    return sock
