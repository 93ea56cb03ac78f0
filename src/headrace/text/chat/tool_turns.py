"""Rewrites earlier tool calls and their results, for a chat template that would reject, drop or mismatch them.

Each function takes normalized messages, and changes none of them in place.
"""

import hashlib
import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import groupby
from typing import Any, Final, NamedTuple

from headrace.text.chat.formats.description import CallForm
from headrace.text.chat.formats.writer import write_calls
from headrace.text.chat.message import IMAGE_MARK, Message
from headrace.text.chat.parsers.pieces import ToolCall

RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"
NO_RESULT: Final = "No result was given."
_PLAIN_ID: Final = re.compile(r"[a-zA-Z0-9]{9}")


class _Exchange(NamedTuple):
    """A message, and the tool results that directly follow it."""

    message: Message | None  # None if the conversation starts with results
    answers: list[tuple[int, Message]]  # the results of the message's calls, each with the index of its call
    strays: list[Message]  # the results that answer none of its calls


def calls_in_result_order(messages: list[Message]) -> list[Message]:
    """Sorts each message's calls into the order of their results. Calls without a result come last.

    Most templates show no ids, so only its position says which call a result answers. The calls move and not the
    results, because the images in results must reach the prompt in the order of the request.
    """
    rewritten: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and rewritten and len(calls := dict(enumerate(rewritten[-1].get("tool_calls", ())))) > 1:
            answered = [calls.pop(index) for index, _ in _match_results(rewritten[-1], run).answers]
            rewritten[-1] = rewritten[-1] | {"tool_calls": [*answered, *calls.values()]}
        rewritten += run
    return rewritten


def with_missing_results(messages: list[Message]) -> list[Message]:
    """Answers the calls that a later message leaves without a result. Apply `calls_in_result_order` first."""
    filled: list[Message] = []
    waiting: deque[dict[str, Any]] = deque()
    for message in messages:
        if message["role"] != "tool":
            filled += ({"role": "tool", "tool_call_id": call.get("id", ""), "content": NO_RESULT} for call in waiting)
            waiting = deque(message.get("tool_calls", ()))
        elif waiting:
            waiting.popleft()
        filled.append(message)
    return filled


def calls_as_text(message: Message, form: CallForm) -> Message:
    """Writes the message's calls after its text."""
    if "tool_calls" not in message:
        return message
    functions = (call["function"] for call in message["tool_calls"])
    calls = [ToolCall(each["name"], json.dumps(each["arguments"], ensure_ascii=False)) for each in functions]
    content = "\n".join(filter(None, (message["content"], write_calls(form, calls))))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def results_as_text(messages: list[Message]) -> list[Message]:
    """Turns each run of tool results into one user message."""
    rewritten: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"{RESULT_OPEN}\n{message['content']}\n{RESULT_CLOSE}" for message in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += run
    return rewritten


def strays_as_text(messages: list[Message]) -> list[Message]:
    """Turns the results that answer no call of the message before them into user text."""
    rewritten: list[Message] = []
    for message, answers, strays in _exchanges(messages):
        rewritten += filter(None, (message, *(result for _, result in answers), *results_as_text(strays)))
    return rewritten


def with_named_results(messages: list[Message]) -> list[Message]:
    """Gives each result the name and the id of the call that it answers."""
    rewritten: list[Message] = []
    for message, answers, strays in _exchanges(messages):
        if message:
            rewritten.append(message)
            for index, result in answers:
                call = message["tool_calls"][index]
                rewritten.append({"name": call["function"]["name"], "tool_call_id": call.get("id", "")} | result)
        rewritten += strays
    return rewritten


def one_call_each(messages: list[Message]) -> list[Message]:
    """Gives each tool call its own message, followed by its result. Calls without a result come first."""
    split: list[Message] = []
    for message, answers, strays in _exchanges(messages):
        if message and "tool_calls" in message:
            calls, results = message["tool_calls"], dict(answers)
            for index in (*(index for index in range(len(calls)) if index not in results), *results):
                split += filter(None, (message | {"tool_calls": [calls[index]]}, results.get(index)))
                message = {"role": message["role"], "content": ""}  # Only the first has the text and the reasoning.
        elif message:
            split.append(message)
        split += strays
    return split


def text_before_calls(messages: list[Message]) -> list[Message]:
    """Gives the text beside tool calls a message of its own. The reasoning stays with the calls."""
    split: list[Message] = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            split.append({"role": message["role"], "content": message["content"]})
        split.append(message | {"content": ""} if "tool_calls" in message else message)
    return split


def with_plain_ids(message: Message) -> Message:
    """Hashes call ids to nine letters and digits, since Mistral's templates reject any other id."""

    def plain(call_id: object) -> str:
        text = str(call_id)
        return text if _PLAIN_ID.fullmatch(text) else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": plain(call.get("id"))} for call in message["tool_calls"]]}
    return message | {"tool_call_id": plain(message.get("tool_call_id"))} if message["role"] == "tool" else message


def _exchanges(messages: list[Message]) -> Iterator[_Exchange]:
    message: Message | None = None
    results: list[Message] = []
    for each in messages:
        if each["role"] == "tool":
            results.append(each)
        else:
            yield _match_results(message, results)
            message, results = each, []
    yield _match_results(message, results)


def _match_results(message: Message | None, results: list[Message]) -> _Exchange:
    """Matches results to calls by id. If ids repeat or a result has none, the first unanswered call is taken.

    The rewrites move stray results behind the answers, but images must keep their order. So after a stray result with
    an image, every result with an image counts as stray.
    """
    calls = message.get("tool_calls", ()) if message else ()
    waiting: dict[str | None, deque[int]] = {None: deque(range(len(calls)))}
    for index, call in enumerate(calls):
        waiting.setdefault(str(call.get("id")), deque()).append(index)
    answers: dict[int, Message] = {}
    strays: list[Message] = []
    has_stray_image = False
    for result in results:
        has_image = IMAGE_MARK in result["content"]
        candidates = waiting.get(str(result["tool_call_id"]) if "tool_call_id" in result else None)
        while candidates and candidates[0] in answers:
            candidates.popleft()
        if candidates and not (has_image and has_stray_image):
            answers[candidates.popleft()] = result
        else:
            strays.append(result)
            has_stray_image |= has_image
    return _Exchange(message, list(answers.items()), strays)
