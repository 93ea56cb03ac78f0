"""Where a prefill worker listens, and whom a decode worker may call."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import Any

from headrace.core.errors import LaunchError
from headrace.disaggregation.transport.wire import LinkError

logger = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        advice = "choose another --disaggregation-bootstrap-port"
        raise LaunchError(f"cannot hand out KV on {host} port {port} ({error.strerror}); {advice}") from error
    listener.setblocking(False)
    logger.info("Handing out KV on %s port %d", host, listener.getsockname()[1])
    return listener


class Peers:
    """Clients choose `bootstrap_host`, so what is checked is the very address that is then called."""

    def __init__(self, allowed: Sequence[str] = ()) -> None:
        self._networks: list[IPv4Network | IPv6Network] = []
        self._names: list[str] = []
        for entry in allowed:
            try:
                self._networks.append(ip_network(entry, strict=False))
            except ValueError:
                if not entry or set(entry) & set(":/, "):
                    advice = "give hosts, addresses or networks such as 10.0.0.0/8, without ports"
                    raise LaunchError(f"--disaggregation-peers cannot use {entry!r}: {advice}") from None
                self._names.append(entry)

    async def call(self, host: str, port: int) -> socket.socket:
        if not 0 < port < 1 << 16:
            raise LinkError("cannot be reached (there is no such port)", 400)
        failure = LinkError("is not among --disaggregation-peers", 403)
        named = {address[0] for name in self._names for _, address in await _resolve(name, 0)}
        if not (found := await _resolve(host.strip("[]"), port)):
            raise LinkError("cannot be found by that name")
        for family, address in found:
            if not self._allows(address[0], named):
                continue
            try:
                return await _connect(family, address)
            except OSError as error:
                reason = "nothing listens there" if isinstance(error, ConnectionRefusedError) else error.strerror
                failure = LinkError(f"cannot be reached ({reason})")
        raise failure

    def _allows(self, address: str, named: set[str]) -> bool:
        if not self._networks and not self._names:
            return True
        return address in named or any(ip_address(address) in network for network in self._networks)


async def _resolve(host: str, port: int) -> list[tuple[socket.AddressFamily, tuple[Any, ...]]]:
    """Anew for each call, since a worker that is replaced keeps its name and not its address."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return []
    return [(family, address) for family, *_, address in found]


async def _connect(family: socket.AddressFamily, address: tuple[Any, ...]) -> socket.socket:
    connection = socket.socket(family)
    try:
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, address)
    except BaseException:
        connection.close()
        raise
    return connection
