"""Binds the HTTP and gRPC ports. This comes before loading the model, so a busy port fails the launch at once."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.config.flags import format_flag
from headrace.config.server_args import ServerArgs
from headrace.core.errors import LaunchError

BACKLOG: Final = 4096
_LAST_PORT: Final = 65535


class Ports(Struct, frozen=True):
    args: ServerArgs  # the arguments, with each port 0 replaced by the port that the kernel chose
    http: socket.socket
    grpc: socket.socket | None


@contextmanager
def open_ports(args: ServerArgs) -> Iterator[Ports]:
    with ExitStack() as stack:
        sockets = {
            flag: stack.enter_context(_listen(args.host, port, flag)) for flag, port in _requested_ports(args).items()
        }
        chosen = replace(args, **{flag: listener.getsockname()[1] for flag, listener in sockets.items()})
        if args.grpc_mode:
            yield Ports(chosen, http=sockets["grpc_http_sidecar_port"], grpc=sockets["port"])
        else:
            yield Ports(chosen, http=sockets["port"], grpc=sockets.get("grpc_port"))


def authority(host: str, port: int) -> str:
    """Returns `host:port` as a URL spells it."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _requested_ports(args: ServerArgs) -> dict[str, int]:
    if not args.grpc_mode:
        return {"port": args.port} | ({} if args.grpc_port is None else {"grpc_port": args.grpc_port})
    if args.grpc_port is not None:
        raise LaunchError("--grpc-mode serves gRPC on --port, and --grpc-port serves it beside HTTP. Give only one.")
    sidecar = args.grpc_http_sidecar_port
    if sidecar is None and args.port == _LAST_PORT:
        raise LaunchError(f"No port follows {_LAST_PORT}. Give --grpc-http-sidecar-port.")
    next_port = args.port + 1 if args.port else 0
    return {"port": args.port, "grpc_http_sidecar_port": next_port if sidecar is None else sidecar}


def _listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both_families = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both_families)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise LaunchError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another {format_flag(flag)} or --host."
        ) from None
