"""The limits on a request's size. `docs/http-api.md` states each of them."""

from typing import Final

from headrace.core.errors import Field, InvalidRequestError

MAX_BODY_BYTES: Final = 32 << 20
MAX_BODY_COMMAS: Final = 1 << 22
MAX_BODY_NESTS: Final = 1 << 19  # `[`, `{` and `:`
MAX_UPLOAD_MODELS: Final = 16  # upload size, in multiples of the loaded weights (4 bits here may be 32 in a trainer)
MAX_UPLOAD_SILENCE_SECONDS: Final = 60
MAX_UPLOADS: Final = 16  # concurrent tensor uploads; the others wait unread
MAX_N: Final = 4096
MAX_SAMPLES: Final = 65_536  # prompts times `n`
MAX_CALL_TOKENS: Final = 1 << 25  # prompt tokens over all samples
MAX_CALL_IMAGES: Final = 4096  # distinct images over all prompts
MAX_CALL_PIXELS: Final = 1 << 29  # over those images; each counts at the larger of its original and resized size
MAX_CALL_DOWNLOAD_BYTES: Final = 256 << 20
MAX_LIVE_PIXEL_BYTES: Final = 2 << 30  # over all unfinished requests
MAX_BANNED_NGRAM: Final = 128
MAX_BAN_WINDOW: Final = 4096  # the n-gram ban searches this many tokens at every step
MAX_DOCUMENT_PAGES: Final = 1000
MAX_DOCUMENT_TOKENS: Final = 1 << 21  # output tokens over all page groups
MAX_ID_CHARS: Final = 1024
MAX_CALL_ID_CHARS: Final = 1 << 23  # over all samples, whose ids each begin with the call's
MAX_LABEL_CHARS: Final = 256  # of a weight version, or the name of a group or an adapter
MAX_PATH_CHARS: Final = 4096
MAX_STOPS: Final = 32  # of strings, and of regexes
MAX_STOP_CHARS: Final = 1024
MAX_LOGPROBS_PER_TOKEN: Final = 1024  # of top tokens, and of named ones
MAX_CALL_LOGPROBS: Final = 1 << 23
MAX_CALL_DIMENSIONS: Final = 1 << 23  # of embeddings, over all inputs
MAX_CHARS_PER_TOKEN: Final = 128  # a text that would need a higher average to fit is refused without tokenizing
MAX_TOKENIZE_SIZE: Final = 1 << 22  # characters to tokenize, or tokens to detokenize
MAX_SESSION_BYTES: Final = 256 << 20  # over all sessions
MAX_REPEATED_HISTORY: Final = 1 << 23  # session tokens that are copied for the second and later prompts of a batch
MAX_TOOLS: Final = 1024
MAX_TOOL_NAME_CHARS: Final = 256
MAX_STORED_RESPONSES: Final = 10_000
MAX_STORED_BYTES: Final = 128 << 20  # over all stored responses
MAX_WAIT_SECONDS: Final = 86_400


def check_limit(field: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InvalidRequestError((Field(field), f" comes to {count} {unit}, but the limit is {limit}."))


def too_long(max_tokens: int, *problem: str | Field, field: str | None = None) -> InvalidRequestError:
    # Clients match this wording.
    return InvalidRequestError(
        (f"This model's maximum context length is {max_tokens} tokens, but ", *problem, "."), field
    )
