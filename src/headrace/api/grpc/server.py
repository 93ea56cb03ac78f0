"""The gRPC server and its table of methods. The server runs on the service's own event loop."""

import asyncio
import socket
from typing import Any, Final

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace.api.access import Access, ApiKeys
from headrace.api.body_budget import BodyBudget
from headrace.api.grpc import adapters, control, embed, generate, health, kv_events, reports
from headrace.api.grpc.rpc import Method, RpcEndpoint
from headrace.api.grpc.tokenizer import TokenizerArchive
from headrace.api.ports import authority
from headrace.core.errors import LaunchError
from headrace.service.protocol.limits import MAX_BODY_BYTES
from headrace.service.service import Service

_SCHEDULER: Final = pb.DESCRIPTOR.services_by_name["SglangScheduler"]
_HEALTH: Final = health_pb2.DESCRIPTOR.services_by_name["Health"]

MAX_METADATA_BYTES: Final = 16 << 10
MAX_CONNECTION_CALLS: Final = 1 << 16  # A gateway sends all its RPCs over one connection.
HANDSHAKE_SECONDS: Final = 10
IDLE_SECONDS: Final = 300  # A connection with no RPC for this long is closed. The client reconnects by itself.
PING_SECONDS: Final = 60  # the time between the server's pings, and the time allowed for an answer

_OPTIONS: Final = (
    ("grpc.so_reuseport", 0),  # Otherwise a second server on the port would silently take half the calls.
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    # gRPC has a soft and a hard limit on metadata, and refuses RPCs at random between the two. Making the limits equal
    # removes that range.
    ("grpc.max_metadata_size", MAX_METADATA_BYTES),
    ("grpc.absolute_max_metadata_size", MAX_METADATA_BYTES),
    ("grpc.max_concurrent_streams", MAX_CONNECTION_CALLS),
    ("grpc.server_handshake_timeout_ms", HANDSHAKE_SECONDS * 1000),
    ("grpc.max_connection_idle_ms", IDLE_SECONDS * 1000),
    ("grpc.keepalive_time_ms", PING_SECONDS * 1000),
    ("grpc.keepalive_timeout_ms", PING_SECONDS * 1000),
    # The gateway pings idle connections. With the default settings, gRPC would close a connection for doing that.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    # A burst of calls has to wait for the event loop. With gRPC's default limits, most of them would be refused.
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
)


def _methods(service: Service) -> dict[Any, dict[str, Method]]:
    """Returns the methods by service descriptor, and then by name."""
    tokenizer = TokenizerArchive(service.info.tokenizer_folder, service.args.chat_template)
    scheduler = {
        "Generate": Method(generate.generate, waits_for_model=True),
        "Embed": Method(embed.embed, waits_for_model=True),
        "GetModelInfo": Method(reports.get_model_info),
        "GetServerInfo": Method(reports.get_server_info),
        "GetLoads": Method(reports.get_loads),
        "GetTokenizer": Method(tokenizer.send),
        "Abort": Method(control.abort, Access.OPERATOR),
        "FlushCache": Method(control.flush_cache, Access.OPERATOR),
        "SubscribeKvEvents": Method(kv_events.subscribe, Access.OPERATOR),  # It reveals every client's tokens.
        "StartProfile": Method(control.start_profile, Access.ADMIN),
        "StopProfile": Method(control.stop_profile, Access.ADMIN),
        "LoadLoRAAdapter": Method(adapters.load, Access.ADMIN),
        "UnloadLoRAAdapter": Method(adapters.unload, Access.ADMIN),
        "ListLoadedLoRAAdapters": Method(adapters.list_loaded),
        "HealthCheck": Method(health.health_check, Access.PUBLIC),
    }
    standard = {"Check": Method(health.check, Access.PUBLIC), "Watch": Method(health.watch, Access.PUBLIC)}
    return {_SCHEDULER: scheduler, _HEALTH: standard}


class GrpcServer:
    """Serves the gRPC methods. Create it on the running event loop.

    gRPC cannot use an existing socket, and binds its own. The `reserved` socket only keeps other processes from taking
    the port while the model loads, and `start` closes it.
    """

    def __init__(self, service: Service, reserved: socket.socket, budget: BodyBudget, max_connections: int) -> None:
        self._reserved = reserved
        self._server = grpc.aio.server(options=[*_OPTIONS, ("grpc.max_allowed_incoming_connections", max_connections)])
        self._forced_stop: asyncio.Task[None] | None = None
        keys, tables = ApiKeys(service.args.server), _methods(service)
        for descriptor, methods in tables.items():
            handlers = {
                name: RpcEndpoint(descriptor.methods_by_name[name], method, service, keys, budget).as_handler()
                for name, method in methods.items()
            }
            generic = grpc.method_handlers_generic_handler(descriptor.full_name, handlers)
            self._server.add_generic_rpc_handlers([generic])
        names = [*(descriptor.full_name for descriptor in tables), reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)

    async def start(self) -> None:
        address = authority(*self._reserved.getsockname()[:2])
        self._reserved.close()
        try:
            self._server.add_insecure_port(address)
        except RuntimeError:
            raise LaunchError(f"Cannot listen on {address} for gRPC.") from None
        await self._server.start()

    async def close(self) -> None:
        await self._server.stop(grace=86_400)  # `drop_connections` cuts this wait short.

    def drop_connections(self) -> None:
        self._forced_stop = asyncio.create_task(self._server.stop(grace=None))
