"""A blocking HTTP client that opens a new connection for each call."""

import http.client
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Final
from urllib.parse import urlsplit

import msgspec

from headrace.clients.bench.errors import BenchmarkError, RefusedError
from headrace.clients.remote import Remote

_CONNECTIONS: Final = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


class BlockingClient(Remote):
    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """POSTs `body`, or GETs without one, and returns the JSON reply."""
        with self.open(route, body) as response:
            return msgspec.json.decode(response.read())

    @contextmanager
    def open(self, route: str, body: dict[str, Any] | None = None) -> Iterator[http.client.HTTPResponse]:
        """POSTs `body`, or GETs without one, and yields the response.

        Every failure becomes a `BenchmarkError`, including one while the caller reads or decodes the response.
        """
        try:
            parts = urlsplit(self.url)
            method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
            with closing(_CONNECTIONS[parts.scheme](parts.netloc, timeout=self.timeout)) as connection:
                connection.request(method, parts.path + route, data, self.headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        text = self.quote(response.read(65536).decode(errors="replace"))
                        raise RefusedError(f"{self.url}{route} answered {response.status}: {text}")
                    yield response
        except TimeoutError:
            raise BenchmarkError(f"{self.url} was silent for {self.timeout:g} s.") from None
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise BenchmarkError(f"The connection to {self.url} failed: {self.quote(str(error))}") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise BenchmarkError(f"{self.url}{route} does not answer in OpenAI's format: {error}") from None
