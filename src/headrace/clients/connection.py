"""One way to reach a model, whether a server has it or this process."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, Final, TypeVar

import httpx2
import msgspec
import uvloop

from headrace.clients.remote import Remote
from headrace.clients.remote_replies import Models
from headrace.config.server_args import ServerArgs
from headrace.core.errors import HeadraceError

T = TypeVar("T")

_OWN: Final = Remote("http://localhost")  # only a name: `AppTransport` opens no socket
_CONNECT_SECONDS: Final = 10.0
_GREETING_SECONDS: Final = 30.0


class ServerError(HeadraceError):
    """A request got no answer that could be used."""


class Connection:
    def __init__(
        self,
        name: str,
        remote: Remote,
        transport: httpx2.AsyncBaseTransport,
        failure: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.name = name
        self.quote = remote.quote
        self.failure = failure  # why no request will ever be answered again, where that can be known
        self._remote = remote
        self._client = httpx2.AsyncClient(transport=transport, headers=remote.headers)

    @asynccontextmanager
    async def open(self, route: str, body: bytes | None = None) -> AsyncIterator[httpx2.Response]:
        """POSTs `body`, or GETs without one. Leaving the block early aborts the request.

        A failure to read or decode the response inside the block becomes a `ServerError` too.
        """
        method, silence = "POST", self._remote.timeout
        if body is None:
            method, silence = "GET", min(silence, _GREETING_SECONDS)
        timeout = httpx2.Timeout(silence, connect=_CONNECT_SECONDS)
        try:
            async with self._client.stream(method, self._remote.url + route, content=body, timeout=timeout) as response:
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.InvalidURL) as error:
            raise ServerError(f"Cannot connect to {self.name}: {self._cause(error)}.") from None
        except httpx2.TimeoutException:
            raise ServerError(f"{self.name} was silent for {silence:g} s.") from None
        except (httpx2.SSEError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ServerError(f"{self.name} does not answer in OpenAI's format: {self._cause(error)}.") from None
        except (httpx2.HTTPError, OSError, UnicodeError) as error:
            raise ServerError(f"The connection to {self.name} broke: {self._cause(error)}.") from None

    async def get(self, route: str, shape: type[T]) -> T:
        async with self.open(route) as response:
            content = await response.aread()
            if response.status_code != 200:
                raise ServerError(self.refusal(response.status_code, content))
            return msgspec.json.decode(content, type=shape)

    async def models(self) -> list[str]:
        """The first call of a command, so that a wrong URL or key stops it before it has begun."""
        return [model.id for model in (await self.get("/v1/models", Models)).data]

    def refusal(self, status: int, content: bytes) -> str:
        advice = ""
        if status == 401:
            has_key = "Authorization" in self._remote.headers
            advice = " (it refuses this key; give its --api-key)" if has_key else " (give its key with --api-key)"
        return f"{self.name} answered {status}: {self.quote(error_fields(content)['message'])}{advice}"

    async def close(self) -> None:
        await self._client.aclose()

    def _cause(self, error: BaseException) -> str:
        """The innermost error has the plainest words."""
        while inner := error.__cause__ or error.__context__:
            if not isinstance(inner, Exception):
                break
            error = inner
        return self.quote(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")


def error_fields(content: bytes) -> dict[str, Any]:
    """Those of OpenAI's error body. From any other body, its text as the `message`."""
    with suppress(ValueError, RecursionError):
        match msgspec.json.decode(content):
            case {"error": {"message": str()} as fields} | ({"message": str()} as fields):
                return dict(fields)
    return {"message": content[:4096].decode(errors="replace")}


@contextmanager
def connect(target: Remote | ServerArgs) -> Iterator[tuple[Connection, asyncio.Runner]]:
    """The connection works only in this runner, where Ctrl-C cancels the coroutine and then raises."""
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner, ExitStack() as stack:
        if isinstance(target, Remote):
            unlimited = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
            connection = Connection(target.url, target, httpx2.AsyncHTTPTransport(limits=unlimited))
        else:
            from headrace.clients.in_process import AppTransport, loaded

            service = stack.enter_context(loaded(target, runner))
            connection = Connection("The engine", _OWN, AppTransport(service), lambda: service.failure)
        stack.callback(lambda: runner.run(connection.close()))
        yield connection, runner
