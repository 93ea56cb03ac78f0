"""A remote server's URL and key, and the sanitizing of its messages for display."""

import re
from typing import Final

from headrace.core.errors import HeadraceError

TIMEOUT_SECONDS: Final = 1800.0
_URL: Final = re.compile(r"https?://([\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d{1,5})?(/[\w.~%:/-]*)?", re.ASCII)
_ROUTE: Final = re.compile(r"(/v1(/(chat/completions|completions|embeddings|models|responses))?)?/*$")
_QUOTE_LIMIT: Final = 300


class Remote:
    """A server's validated base URL, with the headers and timeout for requests to it."""

    def __init__(self, url: str, key: str | None = None, timeout: float = TIMEOUT_SECONDS) -> None:
        found = _URL.fullmatch(url)
        # Neither error message repeats the user's input, because it may hold a secret.
        if not found or int((found[2] or ":0")[1:]) > 65535:
            raise HeadraceError("A server's URL is http(s)://HOST[:PORT][/PATH], with no password or query.")
        if key and not (key.isascii() and key.isprintable()):
            raise HeadraceError("The API key must be printable ASCII.")
        # Users often paste the URL of a route, so remove a trailing "/v1" or "/v1/...".
        path = found[3]
        self.url = url[: found.start(3)] + _ROUTE.sub("", path) if path else url
        self.timeout = timeout
        self.headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._key = key

    def quote(self, text: str) -> str:
        """Returns a server's message as one short line, without the API key, which some servers repeat in errors."""
        words = (text.replace(self._key, "***") if self._key else text).split()
        return printable(" ".join(words)[:_QUOTE_LIMIT])


def printable(text: str) -> str:
    """Replaces unprintable characters, which XML cannot hold and a terminal would interpret."""
    return "".join(char if char.isprintable() else "\N{REPLACEMENT CHARACTER}" for char in text)
