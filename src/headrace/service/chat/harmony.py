"""Chat in harmony, gpt-oss's format: its reasoning efforts, and how to skip its reasoning.

In harmony, the model's output is a series of messages, and each message's header names a channel. The `analysis`
channel holds reasoning, `commentary` holds tool calls and any text before them, and `final` holds the answer.
"""

from typing import Final

from msgspec.structs import replace

from headrace.service.protocol.call import Conversation
from headrace.text.chat.parsers.harmony import ANALYSIS, ASSISTANT, END, MESSAGE

# gpt-oss knows only low, medium and high.
_EFFORTS: Final = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def fit(conversation: Conversation, think: bool) -> Conversation:
    """Sets the reasoning effort to one that the model knows."""
    kwargs = conversation.template_kwargs or {}
    effort = str(kwargs.get("reasoning_effort") or ("medium" if think else "low"))
    return replace(conversation, template_kwargs=kwargs | {"reasoning_effort": _EFFORTS.get(effort, effort)})


def skip_reasoning(prompt: str) -> str:
    """Appends an empty analysis message. The model has no switch for reasoning, but answers directly after one."""
    return f"{prompt}{ANALYSIS}{MESSAGE}{END}{ASSISTANT}" if prompt.endswith(ASSISTANT) else prompt
