"""The state of a chat: its system prompt, request fields and history."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Turn(NamedTuple):
    question: str
    answer: str


@dataclass
class ChatHistory:
    system: str
    fields: dict[str, Any]  # added to each request's body
    turns: list[Turn] = field(default_factory=list)
    unanswered: str | None = None  # the last question, if it got no answer

    @property
    def limit_field(self) -> str | None:
        """The field that limits an answer's tokens, if one is set."""
        return next((name for name in ("max_completion_tokens", "max_tokens") if self.fields.get(name)), None)

    def body(self, question: str) -> dict[str, Any]:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for turn in self.turns:
            messages += [{"role": "user", "content": turn.question}, {"role": "assistant", "content": turn.answer}]
        messages.append({"role": "user", "content": question})
        return self.fields | {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}

    def record(self, question: str, answer: str) -> None:
        """Adds a turn to the history. An unanswered question is left out, because templates need alternating roles."""
        self.unanswered = None if answer else question
        if answer:
            self.turns.append(Turn(question, answer))

    def pop_question(self) -> str | None:
        """Removes the last question and its answer, and returns the question."""
        question, self.unanswered = self.unanswered, None
        return question or (self.turns.pop().question if self.turns else None)
