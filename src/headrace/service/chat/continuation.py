"""Ends a prompt inside the last assistant message, so that the model continues its reasoning or its text.

A message that has reasoning but neither text nor calls is continued in its reasoning. Any other is continued in its
text, after its reasoning.
"""

from typing import Final

from headrace.text.chat.conventions import PROBE_ANSWER, PROBE_CALLING, PROBE_QUESTION, REASONING_ON
from headrace.text.chat.formats.description import ChatFormat, ReasoningFormat
from headrace.text.chat.message import Message, normalize_messages
from headrace.text.chat.template import ChatTemplate

_PROBE_REASONING: Final = "probe_reasoning"
_MAX_MARKER_CHARS: Final = 128  # more than any template writes between a message's reasoning and its text


def is_only_reasoning(normalized: Message) -> bool:
    has_answer = bool(normalized["content"]) or "tool_calls" in normalized
    return normalized["role"] == "assistant" and bool(normalized.get("reasoning_content")) and not has_answer


def continued_text(message: Message, reasoning_start: str) -> str:
    """Returns what the model has written so far of the part of the message that it continues."""
    (normalized,) = normalize_messages([message])
    written: str = normalized["reasoning_content" if is_only_reasoning(normalized) else "content"]
    return reasoning_start + written if is_only_reasoning(normalized) else written


class ReasoningWriter:
    """Writes the reasoning of a continued message into a prompt, which many templates cannot do.

    Its methods take a `generation_prompt`, which is the rendering of the earlier messages that asks for a new answer.
    """

    def __init__(self, template: ChatTemplate, chat_format: ChatFormat) -> None:
        self._start, self._end = (chat_format.reasoning or ReasoningFormat()).markers
        self._message_start = chat_format.message_start
        self._text_starts = chat_format.text_starts
        # What the model writes between the generation prompt and its reasoning, as far as the template shows that.
        self._opening = self._start
        asking = template.probe([PROBE_QUESTION], template_kwargs=REASONING_ON)
        for answer in (PROBE_CALLING, PROBE_ANSWER):
            messages = [PROBE_QUESTION, answer | {"reasoning_content": _PROBE_REASONING}]
            answered = template.probe(messages, add_generation_prompt=False, template_kwargs=REASONING_ON)
            opening, found, _ = answered[len(asking) :].partition(_PROBE_REASONING)
            if found and answered.startswith(asking) and opening.rstrip().endswith(self._start):
                self._opening = opening

    def open(self, generation_prompt: str) -> str:
        """Returns the generation prompt, ending where the reasoning's text begins."""
        prompt = generation_prompt
        # Some templates turn reasoning off with the end marker. In a series of messages, it ends the user's message.
        if prompt.rstrip().endswith(self._end) and not self._message_start:
            prompt = prompt.rstrip().removesuffix(self._end)
        return prompt if prompt.rstrip().endswith(self._start) else prompt + self._opening

    def is_inline(self, message: Message) -> bool:
        """Returns whether the client wrote the reasoning, with its markers, at the start of the message's text."""
        has_marker: bool = message["content"].lstrip().startswith(self._start)
        return has_marker and not self._message_start and not message.get("reasoning_content")

    def is_closed(self, text: str) -> bool:
        return self._end in text

    def write_inline(self, generation_prompt: str, text: str, masked: str) -> str:
        """Returns the generation prompt followed by an inline text. `masked` is that text with its markup masked.

        A template would drop such reasoning, or put an empty reasoning block of its own before it.
        """
        # Masking keeps each character's position.
        start = text.index(self._start) + len(self._start)
        end = text.find(self._end, start)
        rest = masked[start:] if end < 0 else masked[start:end] + self._end + masked[end + len(self._end) :]
        return self.open(generation_prompt).rstrip() + rest

    def is_misrendered(self, prompt: str, message: Message) -> bool:
        """Returns whether a prompt that ends with a message's text lacks its reasoning, or has the text inside that."""
        text, reasoning = message["content"], message.get("reasoning_content", "").strip()
        if self._end in text or text.lstrip().startswith(self._start):  # The client wrote the markers itself.
            return False
        before = prompt.rstrip().removesuffix(text.strip()).rstrip()
        return before.endswith(self._start) or reasoning not in before[-len(reasoning) - _MAX_MARKER_CHARS :]

    def write(self, generation_prompt: str, message: Message, misrendered: str) -> str:
        """Returns the generation prompt followed by the message's reasoning, closed, and by its text."""
        # The template's own attempt shows which marker, if any, it puts before text.
        ending = misrendered[-len(message["content"]) - _MAX_MARKER_CHARS :]
        text_start = next((each for each in self._text_starts if each in ending), "")
        reasoning = f"{message.get('reasoning_content', '')}{self._end}{self._message_start}"
        return f"{self.open(generation_prompt)}{reasoning}{text_start}{message['content']}"
