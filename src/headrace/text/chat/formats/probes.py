"""Renders small conversations, to see how a chat template writes an assistant's turn."""

import re
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Final, NamedTuple

from msgspec import Struct

from headrace.core.errors import InvalidRequestError
from headrace.text.chat.formats.marker_text import MARKER, atoms, spaced_prefix
from headrace.text.chat.template import ChatTemplate
from headrace.text.schemas import Schema, type_of


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


# These strings have no digits, so that a digit in a rendering is a call's index. The keys are in alphabetical order,
# since some templates sort them.
REASONING: Final = "probe reasoning"
TEXT: Final = "probe answer"
CALL_IDS: Final = ("probeidaa", "probeidbb")  # Mistral's templates accept only nine letters or digits.
FIRST: Final = Call("probe_first", {"probe_key_a": "probe value a", "probe_key_b": "probe value b"})
SECOND: Final = Call("probe_second", {"probe_key_a": "probe value c", "probe_key_b": "probe value d"})
EMPTY: Final = Call("probe_empty", {})
NUMBER: Final = 7531
_QUESTION: Final = "probe question"
_ASKING: Final = {"role": "user", "content": _QUESTION}
_DESCRIPTION: Final = "probe description"
_QUOTED: Final = "a \"b\" \\n <c> & 'é'\nd"
_PADDED: Final = "\n  probe padded \n"
_HARD_NAME: Final = "probe_hard"
_HARD_ARGUMENTS: Final = {
    "count": -12,
    "digits": "12",
    "flag": False,
    "nested": {"items": ["x, y", "z"], "ratio": 0.5},
    "padded": _PADDED,
    "quoted": _QUOTED,
}

# A template that is slower than this is given up on. An ordinary one takes a few milliseconds for all the probes.
_MAX_SECONDS: Final = 2
_MAX_TURN_CHARS: Final = 8_000
_MAX_PROMPT_CHARS: Final = 100_000


def _schema(value: object) -> Schema:
    schema: dict[str, Any] = {"type": type_of(value), "description": "A value"}
    if isinstance(value, dict):
        schema |= {"properties": {key: _schema(each) for key, each in value.items()}, "required": list(value)}
        schema["additionalProperties"] = {"type": "string"}  # Command R+'s template fails without this.
    return schema | {"items": _schema(value[0])} if isinstance(value, list) else schema


FUNCTIONS: Final = {
    name: _schema(arguments) for name, arguments in (FIRST, SECOND, EMPTY, (_HARD_NAME, _HARD_ARGUMENTS))
}


class Turn(Struct, frozen=True):
    """An assistant's message as a template writes it, split as it would be if the model had generated it."""

    prompt: str  # the end of the prompt, from the user's text on
    output: str  # what the model would write, up to the marker that stops it
    end: str  # that marker, and whatever the template writes after it
    calls: tuple[Call, ...] = ()


def _if_one_turn(turn: Turn | None) -> Turn | None:
    """A template may give the text, or each call, a turn of its own. The model then stops after the first."""
    return None if turn and turn.end.strip() and turn.end.strip() in turn.output else turn


class Probes:
    """Shows how a template writes text, reasoning and tool calls. A turn is None if the template does not write it.

    Each conversation is a user's question and an assistant's answer. The answer's rendering begins with the generation
    prompt and ends with an end-of-turn marker. What lies between them is what the model was trained to write.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._deadline = time.thread_time() + _MAX_SECONDS
        self.source = template.source
        # Some templates fail if they are given tools, and others if they are not.
        self._offers_tools = True
        prompt = self._render(None)
        if prompt is None:
            self._offers_tools = False
            prompt = self._render(None)
        before, _, self.generation_prompt = (prompt or "").rpartition(_QUESTION)
        self.lists_tools = _DESCRIPTION in (prompt or "")
        self.instructions = before + self.generation_prompt  # the whole prompt, apart from the user's text
        self._after_question = self._tail(None, add_generation_prompt=False) or ""
        self.has_header = self.generation_prompt != self._after_question  # whether the prompt opens the answer's turn

    @cached_property
    def text(self) -> Turn | None:
        return self._text_turn({"content": TEXT})

    @cached_property
    def reasoning(self) -> Turn | None:
        """A turn with reasoning and then text, or then a call if the template keeps reasoning only there."""
        turn = self._text_turn({"content": TEXT, "reasoning_content": REASONING})
        if turn is None or REASONING not in turn.output:
            turn = self.reasoning_and_call
        return turn if turn and REASONING in turn.output else None

    @cached_property
    def one_call(self) -> Turn | None:
        return self.call_turn([FIRST])

    @cached_property
    def empty_call(self) -> Turn | None:
        return self.one_call and self.call_turn([EMPTY])

    @cached_property
    def text_and_call(self) -> Turn | None:
        return self.one_call and _if_one_turn(self.call_turn([FIRST], text=TEXT))

    @cached_property
    def reasoning_and_call(self) -> Turn | None:
        return self.one_call and self.call_turn([FIRST], reasoning=REASONING)

    @cached_property
    def two_calls(self) -> Turn | None:
        turn = self.call_turn([FIRST, SECOND])
        return _if_one_turn(turn) if turn and FIRST.name in turn.output else None

    @cached_property
    def hard_call(self) -> Turn | None:
        """A call with values of every type, and with strings that a similar format would read differently."""
        turn = self.call_turn([Call(_HARD_NAME, _HARD_ARGUMENTS)])
        # No parser can undo what a careless template does to a value, so those cases prove nothing about a format.
        if turn is None or any(quote + _QUOTED + quote in turn.output for quote in "\"'"):
            return None
        trimmed = self.call_turn([Call(_HARD_NAME, _HARD_ARGUMENTS | {"padded": _PADDED.strip()})])
        return trimmed if trimmed and trimmed.output == turn.output else turn

    def prompt_without_reasoning(self) -> str:
        """Returns the generation prompt when a request turns reasoning off."""
        return (self._render(None, think=False) or "").rpartition(_QUESTION)[2]

    def drops_text_before(self, marker: str) -> bool:
        """Returns whether the template cuts an earlier answer at this marker, as it would to remove reasoning."""
        answer = {"role": "assistant", "content": REASONING + marker + TEXT}
        prompt = self._template.probe([_ASKING, answer, _ASKING], None)
        return TEXT in prompt and REASONING not in prompt

    def call_turn(self, calls: Sequence[Call], text: str = "", reasoning: str | None = None) -> Turn | None:
        tool_calls = [
            {"id": call_id, "type": "function", "function": call._asdict()}
            for call_id, call in zip(CALL_IDS, calls, strict=False)
        ]
        tail = self._tail({"content": text, "tool_calls": tool_calls, "reasoning_content": reasoning})
        if tail is None:
            return None
        prompt, rest = self._split_prompt(tail)
        if (name := re.search(calls[-1].name, rest, re.IGNORECASE)) is None:
            return None
        cut = name.start() + self._find_end(rest[name.start() :], rest)
        return Turn(prompt, rest[:cut], rest[cut:], tuple(calls))

    def _text_turn(self, message: dict[str, Any]) -> Turn | None:
        prompt, rest = self._split_prompt(self._tail(message) or "")
        before, found, after = rest.partition(TEXT)
        if not found:
            return None
        # A marker may close the text before another ends the turn. The latter is what also ends the user's turn, or
        # else the last marker.
        shared = self._after_question.strip()
        if shared and shared in after:
            cut = after.index(shared)
        else:
            cut = max((marker.start() for marker in MARKER.finditer(after)), default=0)
        return Turn(prompt, (before + found + after[:cut]).rstrip(), after[cut:])

    def _split_prompt(self, tail: str) -> tuple[str, str]:
        """Splits a rendered turn into the part that the generation prompt also has, and the rest."""
        prompt = spaced_prefix(self.generation_prompt, tail)
        # Some templates put closing instructions after the last message, and only then the assistant's header.
        header = self.generation_prompt.removeprefix(self._after_question)
        if len(prompt) < len(self._after_question) and header.strip() and header in tail:
            prompt = tail[: tail.index(header)] + header
        # A header that ends in a word, such as `assistant`, may run into the answer.
        if tail.startswith(self.generation_prompt):
            prompt = self.generation_prompt
        return prompt, tail[len(prompt) :]

    def _find_end(self, last_call: str, whole: str) -> int:
        """Returns where the turn ends in the text of its last call. `whole` is all the text after the prompt."""
        ending = atoms(self.text.end.strip() if self.text else "")
        for start in range(len(ending)):
            suffix = "".join(ending[start:]).strip()
            if (start == 0 or MARKER.match(suffix)) and suffix in last_call:
                return last_call.index(suffix)
        # The template ends a call's turn with another marker than a text's, as with Llama's `<|eom_id|>`.
        last = atoms(last_call.rstrip())[-1]
        closes = whole.count(last) > 1 or any(sign in last.lower() for sign in ("/", "end", "close", "suffix"))
        is_stop = "eos" in last.lower() or (bool(ending) and last.startswith("<|") and not closes)
        if is_stop and MARKER.fullmatch(last):
            return last_call.rindex(last)
        return len(last_call)

    def _tail(self, answer: dict[str, Any] | None, add_generation_prompt: bool = False) -> str | None:
        """Returns what the template writes after the user's text."""
        _, found, tail = (self._render(answer, add_generation_prompt) or "").rpartition(_QUESTION)
        return tail if found else None

    def _render(
        self, answer: dict[str, Any] | None, add_generation_prompt: bool = True, think: bool = True
    ) -> str | None:
        if time.thread_time() > self._deadline:
            return None
        messages = [_ASKING, *([{"role": "assistant"} | answer] if answer else [])]
        names = [call["function"]["name"] for call in (answer or {}).get("tool_calls", ())] or [FIRST.name]
        tools = [
            {"type": "function", "function": {"name": name, "description": _DESCRIPTION, "parameters": FUNCTIONS[name]}}
            for name in names
        ]
        try:
            prompt = self._template.render(
                messages,
                tools=tools if self._offers_tools else None,
                add_generation_prompt=add_generation_prompt,
                template_kwargs={"enable_thinking": think, "thinking": think},
            )
        except InvalidRequestError:
            return None
        too_long = len(prompt) > _MAX_PROMPT_CHARS or len(prompt.rpartition(_QUESTION)[2]) > _MAX_TURN_CHARS
        return None if too_long else prompt
