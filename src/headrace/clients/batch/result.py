"""One line of the output file, in OpenAI's batch format.

A result's `id` holds the number of the input line that it answers, and a hash ("digest") of that line's text. A later
run uses the two to match the result to its input.
"""

import re
from typing import Final

import msgspec

ID_PREFIX: Final = "batch_req_"
_ID: Final = re.compile(rf"{ID_PREFIX}(\d{{1,18}})_([0-9a-f]{{16}})")


class ServedBy(msgspec.Struct, frozen=True, omit_defaults=True):
    model: str | None = None
    weights: str | None = None  # a hash of the weight version and of the first rows of a few tensors
    adapter: tuple[str, str] | None = None  # the LoRA adapter's name and path


class Response(msgspec.Struct, omit_defaults=True):
    status_code: int
    request_id: str
    body: msgspec.Raw
    served_by: ServedBy | None = None  # None in files that older versions wrote


class Error(msgspec.Struct):
    code: str
    message: str


class BatchResult(msgspec.Struct):
    id: str
    custom_id: str | None
    response: Response | None
    error: Error | None

    @property
    def succeeded(self) -> bool:
        return self.response is not None and self.response.status_code == 200

    @property
    def origin(self) -> tuple[int, str] | None:
        """The number and digest of the input line, or None if another program wrote this result."""
        found = _ID.fullmatch(self.id)
        return (int(found[1]), found[2]) if found else None


def result_id(number: int, digest: str) -> str:
    return f"{ID_PREFIX}{number}_{digest}"
