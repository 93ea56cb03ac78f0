"""The reply fields that the clients read. OpenAI-compatible servers differ, so nearly all are optional."""

from typing import Annotated, Any, Final

import msgspec

_Count = Annotated[int, msgspec.Meta(ge=0, le=10**9)]


class _Model(msgspec.Struct):
    id: str


class Models(msgspec.Struct):
    data: list[_Model]


class Usage(msgspec.Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None


class Message(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: Message | None = None
    message: Message | None = None
    finish_reason: str | None = None


class Frame(msgspec.Struct):
    """A whole reply or one chunk of a stream, from either completions route."""

    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None

    @property
    def text(self) -> str:
        if not self.choices:
            return ""
        choice = self.choices[0]
        message = choice.delta or choice.message or Message()
        return choice.text or message.content or message.reasoning_content or message.reasoning or ""


decode_frame: Final = msgspec.json.Decoder(Frame).decode
