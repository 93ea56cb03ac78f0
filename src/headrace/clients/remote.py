"""A remote server's URL and key, and the sanitizing of its messages for display."""

import re
from typing import Final

from headrace.core.errors import HeadraceError

TIMEOUT_SECONDS: Final = 1800.0
_URL: Final = re.compile(r"https?://([\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d{1,5})?(/[\w.~%:/-]*)?", re.ASCII)
_ROUTE: Final = re.compile(r"(/v1(/(chat/completions|completions|embeddings|models|responses))?)?/*$")
_QUOTE_LIMIT: Final = 300


class Remote:
    def __init__(self, url: str, key: str | None = None, timeout: float = TIMEOUT_SECONDS) -> None:
        found = _URL.fullmatch(url)
        # Neither message repeats what was given, which may hold a secret.
        if not found or int((found[2] or ":0")[1:]) > 65535:
            raise HeadraceError("A server's URL is http(s)://HOST[:PORT][/PATH], with no password or query.")
        if key and not (key.isascii() and key.isprintable()):
            raise HeadraceError("The API key must be printable ASCII.")
        self.url = url[: found.start(3)] + _ROUTE.sub("", found[3]) if found[3] else url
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
