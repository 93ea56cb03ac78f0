"""The limits on a request's size. `docs/http-api.md` states each of them.

A call is one API request, and a sample is one of its output sequences. A `MAX_CALL_*` limit applies to the total over
all of a call's prompts and samples.
"""

from typing import Final

from headrace.core.errors import Field, InvalidRequestError

MAX_BODY_BYTES: Final = 32 << 20
# Counting a JSON body's commas bounds the number of its values before it is parsed.
MAX_BODY_COMMAS: Final = 1 << 22
MAX_LIST_ITEMS: Final = MAX_BODY_COMMAS  # the items in one list of a gRPC message
MAX_BODY_NESTS: Final = 1 << 19  # the number of `[`, `{` and `:` characters in a body
# A weight upload may be this many times the size of the loaded weights, because a trainer may keep in 32 bits what the
# server keeps in 4.
MAX_UPLOAD_MODELS: Final = 16
MAX_UPLOAD_SILENCE_SECONDS: Final = 60
MAX_UPLOADS: Final = 16  # concurrent weight uploads; the body of a further upload is not read until one ends
MAX_N: Final = 4096
MAX_SAMPLES: Final = 65_536  # prompts times `n`
MAX_CALL_TOKENS: Final = 1 << 25  # prompt tokens over all samples
MAX_CALL_IMAGES: Final = 4096  # distinct images over all prompts
MAX_CALL_PIXELS: Final = 1 << 29  # the pixels of those images, each at the larger of its original and resized size
MAX_CALL_DOWNLOAD_BYTES: Final = 256 << 20
MAX_LIVE_PIXEL_BYTES: Final = 2 << 30  # the image memory of all unfinished requests
MAX_BANNED_NGRAM: Final = 128
MAX_BAN_WINDOW: Final = 4096  # the n-gram ban searches this many tokens at every step
MAX_DOCUMENT_PAGES: Final = 1000
MAX_DOCUMENT_TOKENS: Final = 1 << 21  # output tokens over all page groups
MAX_ID_CHARS: Final = 1024
MAX_CALL_ID_CHARS: Final = 1 << 23  # the total length of a call's sample ids, each of which begins with the call's id
MAX_LABEL_CHARS: Final = 256  # the length of a weight version, a process group's name or an adapter's name
MAX_PATH_CHARS: Final = 4096
MAX_STOPS: Final = 32  # the number of stop strings, and separately of stop regexes
MAX_STOP_CHARS: Final = 1024
MAX_LOGPROBS_PER_TOKEN: Final = 1024  # the number of top logprobs, and separately of `token_ids_logprob`
MAX_CALL_LOGPROBS: Final = 1 << 23
MAX_CALL_DIMENSIONS: Final = 1 << 23  # the total size of a call's embeddings
# A text with more characters than this for each token of the context is refused without being tokenized.
MAX_CHARS_PER_TOKEN: Final = 128
MAX_TOKENIZE_SIZE: Final = 1 << 22  # characters to tokenize, or tokens to detokenize
MAX_SESSION_BYTES: Final = 256 << 20  # the total size of all sessions
# Session tokens that are copied for the second and later prompts of a batch. It matches the most ids that a body may
# hold, because each garbage collection walks them all with every stream stopped.
MAX_REPEATED_HISTORY: Final = 1 << 22
MAX_TOOLS: Final = 1024
MAX_TOOL_NAME_CHARS: Final = 256
MAX_STORED_RESPONSES: Final = 10_000
MAX_STORED_BYTES: Final = 128 << 20  # the total size of all stored responses
MAX_STORED_ITEMS: Final = 100_000  # the items that `item_reference` can name
MAX_STORED_ITEM_BYTES: Final = 64 << 20
MAX_WAIT_SECONDS: Final = 86_400


def check_limit(field: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InvalidRequestError((Field(field), f" comes to {count} {unit}, but the limit is {limit}."))


def too_long(max_tokens: int, *problem: str | Field, field: str | None = None) -> InvalidRequestError:
    # Clients recognize a context length error by this wording, so it must not change.
    return InvalidRequestError(
        (f"This model's maximum context length is {max_tokens} tokens, but ", *problem, "."), field
    )
