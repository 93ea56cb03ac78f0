"""Each model family's reasoning markers, and whether a given prompt leaves the model inside its reasoning."""

from typing import Final

from msgspec import Struct

from headrace.core.constraint import Thinking
from headrace.text.chat.parsers import harmony


class ReasoningFormat(Struct, frozen=True):
    start: str = "<think>"
    end: str = "</think>"
    always: bool = False  # whether the model reasons even if nothing writes the start marker
    unasked: bool = False  # whether the model may write the markers even with reasoning turned off

    @property
    def markers(self) -> tuple[str, str]:
        return self.start, self.end

    def after(self, prompt: str, wanted: bool) -> Thinking | None:
        """Returns the reasoning settings for the output that follows `prompt`, or None if the output has no reasoning.

        `wanted` says whether the request asks for reasoning. It is ignored if the chat template ended the prompt with a
        marker: after the start marker the model is already reasoning, and after the end marker it will not reason.
        """
        tail = prompt.rstrip()
        if tail.endswith(self.start):
            return Thinking(self.start, self.end, begun=True)
        if tail.endswith(self.end) or not (wanted or self.always or self.unasked):
            return None
        return Thinking(self.start, self.end, begun=wanted and self.always)

    def continuing(self, text: str) -> Thinking | None:
        """Returns the reasoning settings for continuing the assistant message `text`.

        The result is None unless `text` opens a reasoning block and does not close it.
        """
        unclosed = text.lstrip().startswith(self.start) and self.end not in text
        return Thinking(self.start, self.end, begun=True) if unclosed else None


# Keyed by the values of `--reasoning-parser`.
REASONING_FORMATS: Final = {
    **dict.fromkeys(("deepseek-r1", "minimax", "qwen3-thinking", "step3", "step3p5"), ReasoningFormat(always=True)),
    **dict.fromkeys(("deepseek-v3", "glm45", "interns1", "kimi_k2", "mimo", "nemotron_3", "qwen3"), ReasoningFormat()),
    # With reasoning off, Gemma 4's template writes an empty block to start a turn, but none after a tool's result.
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>", unasked=True),
    "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    harmony.PARSER: ReasoningFormat(harmony.ANALYSIS + harmony.MESSAGE, harmony.END),
}

# The formats that can be detected from their end marker in a chat template. The first match wins.
DETECTED_FORMATS: Final = {
    **{name: REASONING_FORMATS[name] for name in ("qwen3", "kimi", "mistral")},
    "cohere_command4": ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),
    "gemma4": REASONING_FORMATS["gemma4"],
    "minimax-m3": ReasoningFormat("<mm:think>", "</mm:think>"),
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
}


def detect_reasoning_parser(template: str) -> str | None:
    return next((name for name, candidate in DETECTED_FORMATS.items() if candidate.end in template), None)
