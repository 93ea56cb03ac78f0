"""Serves the page's files from the package."""

from functools import cache
from pathlib import Path
from typing import Final

from starlette.responses import Response

from headrace.api.access import Access
from headrace.api.http.http_request import HttpRequest
from headrace.api.http.operation import (
    GET,
    Contract,
    Routes,
)
from headrace.api.http.routes.sglang.errors import error_body
from headrace.core.errors import RequestError

routes: Final = Routes(error_body, Access.PUBLIC)

_MEDIA_TYPES: Final = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY: Final = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{use} 'none'" for use in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # the browser then refuses to read any string as HTML
)
_HEADERS: Final = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # This keeps a cached script from outliving an upgrade of the server.
}


@routes.add(GET, "/", contract=Contract("Give the status page", reply={"text/html": str}))
async def index(raw_request: HttpRequest) -> Response:
    return _response("index.html")


@routes.add(
    GET,
    "/status/{file}",
    contract=Contract("Give a script, style sheet or icon of the status page", reply={"*/*": str}),
)
async def asset(raw_request: HttpRequest) -> Response:
    return _response(raw_request.starlette.path_params["file"])


def _response(name: str) -> Response:
    if name not in _assets():
        raise RequestError("The status page has no such file.", 404)
    return Response(_assets()[name], headers=_HEADERS, media_type=_MEDIA_TYPES[Path(name).suffix])


@cache
def _assets() -> dict[str, bytes]:
    folder = Path(__file__).with_name("assets")
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix in _MEDIA_TYPES}
