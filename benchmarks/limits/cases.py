"""The stated limits, each with the call that tries it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Final

from benchmarks.limits import requests
from benchmarks.limits.probe import Request, post
from benchmarks.limits.requests import Work, behind_stalled, chat, generate, ids, padded, raw, samples, tokenize
from headrace.api.body_budget import MAX_UNPARSED_BYTES
from headrace.api.http.body.large_json import MAX_BODY_ARRAYS, MAX_BODY_NON_INTEGERS
from headrace.api.http.connection.protocol import MAX_HEAD_BYTES
from headrace.service.protocol import limits
from headrace.text.grammar.limits import MAX_CHARS, MAX_TAGS

CONTEXT: Final = 131_072
VOCABULARY: Final = 49_152
SMOLVLM: Final = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM: Final = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_BYTES: Final = 17 * 512 * 512 * 3  # SmolVLM's tiles of one image
PAUSE: Final = post("/pause_generation", mode="in_place")
STOPS: Final = [f"stop{index}[a-z]+" for index in range(32)]
SCHEMA: Final = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
AMBIGUOUS: Final = 'root ::= root root | [a-z ] | ""'  # Each mask takes longer than the last.
LONG_WORD: Final = {"1488": 100}  # Every token is " something", so the masks' cost does not depend on the weights.


@dataclass(frozen=True)
class Limit:
    name: str
    typical: int
    maximum: int
    build: Callable[[int], Request | Work]
    overshoot: int = 1  # how far to exceed `maximum`; more where the size leaves out some overhead
    refuses: bool = True  # whether sizes over `maximum` are rejected; False if it is only the largest size tried
    is_legal: bool = True  # whether sizes up to `maximum` are accepted
    setup: tuple[Request, ...] = ()
    model: str | None = None  # in place of the tiny one
    flags: tuple[object, ...] = ()
    generates: bool = True  # if not, the bystander polls /health
    exempt_bytes: Callable[[int], int] = lambda size: 0  # what the bound leaves out, such as decoded images


LIMITS: Final = (
    Limit("Context, as ids", 2000, CONTEXT - 1, lambda size: generate(input_ids=ids(size))),
    Limit("Context, as text", 2000, CONTEXT - 1, lambda size: generate(text=" word" * size)),
    Limit("n", 8, limits.MAX_N, lambda size: generate(params={"n": size})),
    Limit("n, with 32 stop regexes", 8, limits.MAX_N, lambda size: generate(2, {"n": size, "stop_regex": STOPS})),
    Limit(
        "n, with a JSON schema",
        8,
        limits.MAX_N,
        lambda size: generate(2, {"n": size, "json_schema": SCHEMA}),
    ),
    Limit(
        "n, with a grammar that is slow to follow",
        1,
        64,
        lambda size: generate(6, {"n": size, "ebnf": AMBIGUOUS, "logit_bias": LONG_WORD}),
        refuses=False,
    ),
    Limit("Samples", 512, limits.MAX_SAMPLES, samples),
    Limit("Samples, streamed", 512, limits.MAX_SAMPLES, lambda size: samples(size, stream=True)),
    Limit(
        "Samples, whose client leaves",
        512,
        limits.MAX_SAMPLES,
        lambda size: replace(samples(size, max_tokens=1000, ignore_eos=True), leave_after=1 + size / 10_000),
        refuses=False,
        exempt_bytes=lambda size: 4 * 200 * size,  # for the least reply that it would have had
    ),
    Limit(
        "Prompts",
        256,
        limits.MAX_SAMPLES,
        lambda size: post("/v1/completions", prompt=["a"] * size, max_tokens=1, temperature=0),
    ),
    Limit(
        "Prompt tokens, with n: 4096",
        80,
        limits.MAX_CALL_TOKENS // limits.MAX_N,
        lambda size: generate(params={"n": limits.MAX_N}, input_ids=ids(size)),
    ),
    Limit(
        "Prompt tokens, with n: 4096 in a session",
        80,
        limits.MAX_CALL_TOKENS // limits.MAX_N,
        lambda size: generate(params={"n": limits.MAX_N}, input_ids=ids(size), session_params={"id": "s"}),
        setup=(post("/open_session", session_id="s"),),
    ),
    Limit(
        "Prompts after a history of 8,192 tokens",
        8,
        limits.MAX_REPEATED_HISTORY // 8192 + 1,
        lambda size: generate(input_ids=[[5]] * size, session_params={"id": "s", "rid": "first"}),
        setup=(
            post("/open_session", session_id="s"),
            generate(input_ids=ids(8191), rid="first", session_params={"id": "s"}),
        ),
    ),
    Limit(
        "Top logprobs, of 1,200 chat tokens",
        5,
        limits.MAX_LOGPROBS_PER_TOKEN,
        lambda size: chat(max_tokens=1200, logprobs=True, top_logprobs=size),
    ),
    Limit(
        "Named logprobs, of 1,200 tokens",
        5,
        limits.MAX_LOGPROBS_PER_TOKEN,
        lambda size: generate(1200, return_logprob=True, token_ids_logprob=ids(size)),
    ),
    Limit("Logprobs in a call", 1 << 15, limits.MAX_CALL_LOGPROBS, requests.scored_prompt),
    Limit(
        "logit_bias",
        100,
        VOCABULARY,
        lambda size: generate(16, {"logit_bias": {str(token): 0.5 for token in range(size)}}),
    ),
    Limit("stop_token_ids", 4, VOCABULARY, lambda size: generate(16, {"stop_token_ids": ids(size)})),
    Limit("Stop strings", 2, limits.MAX_STOPS, lambda size: generate(64, {"stop": ["x" * 1024] * size})),
    Limit("Characters of a stop", 10, limits.MAX_STOP_CHARS, lambda size: generate(64, {"stop": "x" * size})),
    Limit("Characters of a rid, with n: 4096", 32, 1024, lambda size: generate(params={"n": 4096}, rid="r" * size)),
    Limit("/tokenize, English", 10_000, limits.MAX_TOKENIZE_SIZE, lambda size: tokenize("Some words. ", size)),
    Limit("/tokenize, Chinese", 10_000, limits.MAX_TOKENIZE_SIZE, lambda size: tokenize("水力发电站的引水渠", size)),
    Limit("/tokenize, spaces", 10_000, limits.MAX_TOKENIZE_SIZE, lambda size: tokenize(" ", size)),
    Limit("/detokenize", 2000, limits.MAX_TOKENIZE_SIZE - 8, lambda size: post("/detokenize", tokens=ids(size)), 16),
    Limit(
        "Spaces in a prompt, too many for the context",
        16_000_000,
        16_000_000,
        lambda size: generate(text=" " * size),
        is_legal=False,
        refuses=False,
    ),
    Limit("Tool results in a row", 30, 30_000, requests.tool_results, refuses=False),
    Limit("Tools", 20, limits.MAX_TOOLS, requests.with_tools),
    Limit("Characters of a JSON schema", 2000, MAX_CHARS["json_schema"], requests.with_schema),
    Limit(
        "Characters of a regex",
        100,
        MAX_CHARS["regex"],
        lambda size: requests.with_alternatives("regex", size),
    ),
    Limit(
        "Characters of an EBNF",
        2000,
        MAX_CHARS["ebnf"],
        lambda size: requests.with_alternatives("ebnf", size),
    ),
    Limit("Tags in a structural tag", 20, MAX_TAGS, requests.with_tags),
    Limit("Characters of a model's name", 32, 4096, lambda size: chat(model="m" * size)),
    Limit("Characters of a cache_salt", 32, 1024, lambda size: generate(cache_salt="s" * size)),
    Limit(
        "Scores, of 1,024 labels an item",
        8,
        8192,
        lambda size: post("/v1/score", query=[5], items=[[6]] * size, label_token_ids=ids(1024)),
    ),
    Limit("Body, bytes", 100_000, limits.MAX_BODY_BYTES, padded),
    Limit("Body, bytes after gzip", 100_000, limits.MAX_BODY_BYTES, requests.compressed),
    Limit("Body, integers", 30_000, limits.MAX_BODY_COMMAS - 8, lambda size: padded(0, ids(size)), 16),
    Limit("Body, floats", 10_000, MAX_BODY_NON_INTEGERS - 8, lambda size: padded(0, [0.5] * size), 16),
    Limit("Body, arrays", 1000, MAX_BODY_ARRAYS - 8, lambda size: padded(0, [ids(30)] * size), 16),
    Limit("Body, objects", 1000, limits.MAX_BODY_NESTS // 2 - 8, lambda size: padded(0, [{"a": "b"}] * size), 16),
    Limit("Headers, bytes", 1000, MAX_HEAD_BYTES - 200, requests.with_cookie, 200),
    Limit("Headers, of 30 MiB", 30 << 20, 30 << 20, requests.with_cookie, is_legal=False, refuses=False),
    Limit(
        "Connections that stall in their headers",
        50,
        1100,
        lambda size: behind_stalled(size, b"POST /generate HTTP/1.1\r\n", generate()),
        refuses=False,
    ),
    Limit(
        "Uploads that stall at 30 MB",
        1,
        40,
        lambda size: behind_stalled(size, raw(padded(30_000_001), missing=1), generate()),
        refuses=False,
        exempt_bytes=lambda size: MAX_UNPARSED_BYTES,
    ),
    Limit(
        "Queued calls of 65,536 samples",
        1,
        2,
        lambda size: behind_stalled(
            size - 1,
            raw(samples(limits.MAX_SAMPLES, max_tokens=1000, ignore_eos=True)),
            replace(samples(limits.MAX_SAMPLES), leave_after=5 if size < 4 else None),
        ),
        overshoot=2,
        exempt_bytes=lambda size: 512 << 20,  # the default --max-request-memory under the cap
    ),
    Limit("Sessions", 40, 4096, lambda size: requests.repeated(post("/open_session"), size)),
    Limit(
        "Stored responses",
        100,
        limits.MAX_STORED_RESPONSES + 1,
        lambda size: requests.repeated(post("/v1/responses", input="Hi", max_output_tokens=1), size),
        refuses=False,
    ),
    Limit(
        "Images of 8x8, of which 7 fill the context",
        1,
        7,
        requests.with_images,
        93,
        model=SMOLVLM,
        setup=(PAUSE,),
        generates=False,
        exempt_bytes=lambda size: size * IMAGE_BYTES,
    ),
    Limit(
        "Rows of an image 8,192 wide",
        128,
        8192,
        lambda size: requests.with_images(1, 8192, size),
        model=SMOLVLM,
        setup=(PAUSE,),
        generates=False,
        exempt_bytes=lambda size: 2 * 4 * 8192 * size + IMAGE_BYTES,  # as decoded, and as RGB
    ),
    Limit(
        "Pages of a PDF",
        10,
        limits.MAX_DOCUMENT_PAGES,
        requests.with_pages,
        model=SMOLVLM,
        setup=(PAUSE,),
        generates=False,
        exempt_bytes=lambda size: 2 * IMAGE_BYTES,
    ),
    Limit(
        "Embedding inputs",
        32,
        limits.MAX_CALL_DIMENSIONS // 384,
        lambda size: post("/v1/embeddings", input=["a"] * size),
        model=MINILM,
        flags=("--is-embedding",),
        generates=False,
    ),
)
