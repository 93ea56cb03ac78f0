"""What `Http1Protocol` assumes of Uvicorn's internals. A failure here means that Uvicorn has changed one of them."""

import ast
import asyncio
import inspect
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
from starlette.responses import Response
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

import headrace
from headrace.api.http.connection import protocol
from headrace.api.http.connection.protocol import Http1Protocol, ProtocolFactory
from headrace.api.http.connection.tracker import ConnectionTracker

pytestmark = pytest.mark.anyio

OVERRIDDEN = {
    "connection_made",
    "connection_lost",
    "data_received",
    "on_message_begin",
    "on_header",
    "on_headers_complete",
    "on_message_complete",
    "on_response_complete",
    "_start_asgi_task",
}
ASSIGNED = {"on_body", "app", "cycle", "parser"}  # Uvicorn's attributes that the subclass replaces


def assigned_attributes(cls):
    nodes = ast.walk(ast.parse(inspect.getsource(cls)))
    stores = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {node.attr for node in stores if isinstance(node.value, ast.Name) and node.value.id == "self"}


def test_no_other_module_imports_uvicorn():
    sources = Path(headrace.__file__).parent.rglob("*.py")
    importers = [path for path in sources if re.search(r"^\s*(from|import) uvicorn\b", path.read_text(), re.MULTILINE)]
    assert importers == [Path(protocol.__file__)]


def test_the_subclass_replaces_exactly_the_members_that_it_means_to():
    theirs = {*vars(HttpToolsProtocol), *assigned_attributes(HttpToolsProtocol)}
    assert {name for name in vars(Http1Protocol) if not name.startswith("__")} & theirs == OVERRIDDEN
    assert assigned_attributes(Http1Protocol) & theirs == ASSIGNED
    for name in OVERRIDDEN:
        parameters = [list(inspect.signature(vars(cls)[name]).parameters) for cls in (Http1Protocol, HttpToolsProtocol)]
        assert parameters[0] == parameters[1], name


def test_the_members_that_the_subclass_uses_exist():
    assert {"_unset_keepalive_if_required", "shutdown"} <= vars(HttpToolsProtocol).keys()
    assert {"config", "flow", "headers", "loop", "pipeline", "url"} <= assigned_attributes(HttpToolsProtocol)
    cycle_fields = {"body", "disconnected", "keep_alive", "message_event", "response_started", "transport"}
    assert cycle_fields <= assigned_attributes(RequestResponseCycle)


def test_a_cycle_needs_only_the_transport_methods_that_it_is_given():
    used = set(re.findall(r"self\.transport\.(\w+)", inspect.getsource(RequestResponseCycle)))
    assert used == {"write", "is_closing", "close"}


async def test_pipelined_requests_queue_newest_first_and_start_through_the_hook():
    running = []

    async def app(scope, receive, send):
        running.append(connection._running.scope["path"])
        await Response()(scope, receive, send)

    factory = ProtocolFactory(app, ConnectionTracker(100))
    connection = factory()
    peer = Mock(getsockname=lambda: ("127.0.0.1", 1), getpeername=lambda: ("127.0.0.1", 2))
    connection.connection_made(Mock(get_extra_info={"socket": peer}.get, is_closing=lambda: False))
    connection.data_received(b"".join(b"GET /%d HTTP/1.1\r\n\r\n" % number for number in range(3)))
    assert [cycle.scope["path"] for cycle, _ in connection.pipeline] == ["/2", "/1"]
    assert factory.has_running_handlers
    while factory.has_running_handlers:
        await asyncio.sleep(0)
    assert running == ["/0", "/1", "/2"]
    connection.connection_lost(None)
