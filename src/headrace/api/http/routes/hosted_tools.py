"""Logs the hosted tools, such as `web_search`, that the Responses and Messages APIs leave out of a prompt."""

import logging
from typing import Final

logger = logging.getLogger(__name__)

_MAX_LOGGED_TYPES: Final = 32
_logged_types: Final[set[str]] = set()


def log_left_out(tool_type: str) -> None:
    """Logs each type once, and only so many types, because a client chooses them."""
    if tool_type not in _logged_types and len(_logged_types) < _MAX_LOGGED_TYPES:
        _logged_types.add(tool_type)
        logger.warning(
            "A request offers the hosted tool %a. It is left out of this prompt and of later ones.", tool_type
        )
