"""An async HTTP connection to a model, either on a remote server or loaded in this process."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, Final, TypeVar

import httpx2
import msgspec
import uvloop

from headrace.clients.remote import Remote
from headrace.clients.remote_replies import Models
from headrace.config.model_args import ModelArgs
from headrace.core.errors import HeadraceError

T = TypeVar("T")

# This URL is only a placeholder, because `AppTransport` opens no socket.
_IN_PROCESS: Final = Remote("http://localhost")
_CONNECT_SECONDS: Final = 10.0
_GET_TIMEOUT_SECONDS: Final = 30.0


class ServerError(HeadraceError):
    """A request got no answer that could be used."""


class ModelConnection:
    """Sends HTTP requests to a model, and turns every transport failure into a `ServerError` that names it."""

    def __init__(
        self,
        name: str,
        remote: Remote,
        transport: httpx2.AsyncBaseTransport,
        failure: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.name = name
        self.quote = remote.quote
        self.failure = failure  # a function that returns why the engine has died, if that is known
        self._remote = remote
        self._client = httpx2.AsyncClient(transport=transport, headers=remote.headers)

    @asynccontextmanager
    async def open(self, route: str, body: bytes | None = None) -> AsyncIterator[httpx2.Response]:
        """POSTs `body`, or GETs without one. Leaving the block early aborts the request.

        A failure to read or decode the response inside the block becomes a `ServerError` too.
        """
        method, read_timeout = "POST", self._remote.timeout
        if body is None:
            method, read_timeout = "GET", min(read_timeout, _GET_TIMEOUT_SECONDS)
        timeout = httpx2.Timeout(read_timeout, connect=_CONNECT_SECONDS)
        try:
            async with self._client.stream(method, self._remote.url + route, content=body, timeout=timeout) as response:
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.InvalidURL) as error:
            raise ServerError(f"Cannot connect to {self.name}: {self._cause(error)}.") from None
        except httpx2.TimeoutException:
            raise ServerError(f"{self.name} was silent for {read_timeout:g} s.") from None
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
        """Lists the model ids. A command calls this first, so that a wrong URL or key stops it early."""
        return [model.id for model in (await self.get("/v1/models", Models)).data]

    def refusal(self, status: int, content: bytes) -> str:
        """Returns the message to show for an HTTP error."""
        advice = ""
        if status == 401:
            has_key = "Authorization" in self._remote.headers
            advice = " (it refuses this key; give its --api-key)" if has_key else " (give its key with --api-key)"
        return f"{self.name} answered {status}: {self.quote(error_fields(content)['message'])}{advice}"

    async def close(self) -> None:
        await self._client.aclose()

    def _cause(self, error: BaseException) -> str:
        """Returns the message of the innermost exception, which is usually the clearest."""
        while inner := error.__cause__ or error.__context__:
            if not isinstance(inner, Exception):
                break
            error = inner
        return self.quote(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")


def error_fields(content: bytes) -> dict[str, Any]:
    """Returns the fields of an OpenAI error body. Any other body becomes the `message`."""
    with suppress(ValueError, RecursionError):
        match msgspec.json.decode(content):
            case {"error": {"message": str()} as fields} | ({"message": str()} as fields):
                return dict(fields)
    return {"message": content[:4096].decode(errors="replace")}


@contextmanager
def connect(target: Remote | ModelArgs) -> Iterator[tuple[ModelConnection, asyncio.Runner]]:
    """Yields a connection, and the `asyncio.Runner` that all its coroutines must run in.

    In that runner, Ctrl-C cancels the running coroutine and then raises `KeyboardInterrupt`.
    """
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner, ExitStack() as stack:
        if isinstance(target, Remote):
            unlimited = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
            connection = ModelConnection(target.url, target, httpx2.AsyncHTTPTransport(limits=unlimited))
        else:
            from headrace.clients.in_process import AppTransport, loaded

            service = stack.enter_context(loaded(target, runner))
            connection = ModelConnection("The engine", _IN_PROCESS, AppTransport(service), lambda: service.failure)
        stack.callback(lambda: runner.run(connection.close()))
        yield connection, runner
