"""The stated limits, each with the call that tries it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Final

from benchmarks.limits.probe import Exchange, Request, post
from headrace.service import limits

CONTEXT: Final = 131_072
VOCABULARY: Final = 49_152
STOPS: Final = [f"stop{index}[a-z]+" for index in range(32)]
SCHEMA: Final = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


@dataclass(frozen=True)
class Limit:
    name: str
    usual: int
    most: int
    build: Callable[[int], Request | Callable[[str], Exchange]]  # a request, or work against the server's URL
    refuses: bool = True  # past `most`; false where this is merely the largest size that is tried
    setup: tuple[Request, ...] = ()
    model: str | None = None  # in place of the tiny one
    flags: tuple[object, ...] = ()
    generates: bool = True
    exempt_bytes: Callable[[int], int] = lambda size: 0  # decoded images, or a budget that many calls share


def ids(count: int) -> list[int]:
    return [1000 + index * 7919 % 40_000 for index in range(count)]


def generate(new: int = 1, params: dict[str, Any] | None = None, **body: object) -> Request:
    body = body if {"text", "input_ids"} & body.keys() else {"input_ids": [5], **body}
    return post(
        "/generate",
        sampling_params={"max_new_tokens": new, "ignore_eos": True, "temperature": 0, **(params or {})},
        **body,
    )


def chat(messages: list[Any] | None = None, **body: object) -> Request:
    fields = {"max_tokens": 1, "ignore_eos": True, "temperature": 0, **body}
    return post("/v1/chat/completions", messages=messages or [{"role": "user", "content": "Hi"}], **fields)


def samples(count: int, **body: object) -> Request:
    prompts = -(-count // limits.MAX_N)
    return post(
        "/v1/completions", prompt=[[5]] * prompts, n=-(-count // prompts), **{"max_tokens": 1, "temperature": 0, **body}
    )


def scored_prompt(logprobs: int) -> Request:
    prompt = ids(-(-logprobs // 1024))
    return generate(0, input_ids=prompt, return_logprob=True, top_logprobs_num=1023, logprob_start_len=0)


def tokenize(unit: str, size: int) -> Request:
    return post("/tokenize", prompt=(unit * size)[:size])


LIMITS: Final = (
    Limit("Context, as ids", 2000, CONTEXT - 1, lambda size: generate(input_ids=ids(size))),
    Limit("Context, as text", 2000, CONTEXT - 1, lambda size: generate(text=" word" * size)),
    Limit("n", 8, limits.MAX_N, lambda size: generate(params={"n": size})),
    Limit("n, with 32 stop regexes", 8, limits.MAX_N, lambda size: generate(2, {"n": size, "stop_regex": STOPS})),
    Limit("n, with a JSON schema", 8, limits.MAX_N, lambda size: generate(2, {"n": size, "json_schema": SCHEMA})),
    Limit("Samples", 512, limits.MAX_SAMPLES, samples),
    Limit("Samples, streamed", 512, limits.MAX_SAMPLES, lambda size: samples(size, stream=True)),
    Limit(
        "Samples, whose client leaves",
        512,
        limits.MAX_SAMPLES,
        lambda size: replace(samples(size, max_tokens=1000, ignore_eos=True), leave_after=1 + size / 10_000),
        refuses=False,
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
    Limit("Logprobs in a call", 1 << 15, limits.MAX_CALL_LOGPROBS, scored_prompt),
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
)
