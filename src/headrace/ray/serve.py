"""The HTTP API as a Ray Serve application."""

import asyncio
from collections.abc import Mapping
from typing import Any, Final

from msgspec.structs import replace
from ray import serve
from starlette.types import ASGIApp

from headrace.api.http.app import create_app
from headrace.config.flags import parse_launch_args
from headrace.config.model_args import ModelArgs
from headrace.core.errors import HeadraceError
from headrace.ray.placement import resources
from headrace.service.service import Service

_DEPLOYMENT_DEFAULTS: Final = {
    "name": "Headrace",
    # Serve's default of 5 requests at a time would keep the engine's batch nearly empty. The engine has its own queue
    # and its own limit.
    "max_ongoing_requests": 4096,
    "graceful_shutdown_timeout_s": 300,
}


def build_app(options: Mapping[str, Any]) -> serve.Application:
    """Returns the Ray Serve application.

    `options` holds the flags of `headrace serve`, in snake_case. It may also have the key `deployment`, whose value is
    a dict of arguments for Ray's `serve.deployment`.
    """
    args = parse_launch_args({name: value for name, value in options.items() if name != "deployment"})
    config = _DEPLOYMENT_DEFAULTS | options.get("deployment", {})
    config["ray_actor_options"] = resources(args) | config.get("ray_actor_options", {})
    # The worker binds no port, but `host` also decides the access rules. Serve's proxy may be reachable by anyone, so
    # the worker must not treat itself as a loopback server.
    server = replace(args.server, host="0.0.0.0")
    return serve.deployment(serve.ingress()(Worker), **config).bind(replace(args, server=server))


class Worker:
    """One of Serve's replicas."""

    async def __init__(self, args: ModelArgs) -> None:  # type: ignore[misc]  # Serve awaits it
        self._service = Service(args, asyncio.get_running_loop())
        await self._service.start()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return create_app(self._service)

    async def check_health(self) -> None:
        """Raises if the engine has failed, which makes Serve replace this worker."""
        if failure := self._service.failure:
            raise HeadraceError(failure)

    async def __del__(self) -> None:
        """Serve calls this once the live requests have ended, and also after a failed launch."""
        if service := getattr(self, "_service", None):
            service.stop()
            service.close()
