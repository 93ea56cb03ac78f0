"""The markers that models put around their thinking, and where an answer starts in relation to them."""

from typing import Final

from msgspec import Struct

from headrace.core.constraint import Thinking
from headrace.text.chat.parsers import harmony


class ReasoningFormat(Struct, frozen=True):
    start: str = "<think>"
    end: str = "</think>"
    always: bool = False  # the model thinks even if nothing writes the start marker

    @property
    def markers(self) -> tuple[str, str]:
        return self.start, self.end

    def after(self, prompt: str, wanted: bool) -> Thinking | None:
        """How the answer to a chat prompt thinks, if it may. What the template wrote counts before what is `wanted`."""
        tail = prompt.rstrip()
        if tail.endswith(self.start):
            return Thinking(self.start, self.end, begun=True)
        if tail.endswith(self.end) or not (wanted or self.always):
            return None
        return Thinking(self.start, self.end, begun=wanted and self.always)

    def continuing(self, text: str) -> Thinking | None:
        """How the rest of an answer that begins with `text` thinks."""
        unclosed = text.lstrip().startswith(self.start) and self.end not in text
        return Thinking(self.start, self.end, begun=True) if unclosed else None


# By their names for `--reasoning-parser`.
REASONING_FORMATS: Final = {
    **dict.fromkeys(("deepseek-r1", "minimax", "qwen3-thinking", "step3", "step3p5"), ReasoningFormat(always=True)),
    **dict.fromkeys(("deepseek-v3", "glm45", "interns1", "kimi_k2", "mimo", "nemotron_3", "qwen3"), ReasoningFormat()),
    "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    harmony.PARSER: ReasoningFormat(harmony.ANALYSIS + harmony.MESSAGE, harmony.END),
}

# Those that a template gives away by their end marker. The first that matches counts.
DETECTED_FORMATS: Final = {
    **{name: REASONING_FORMATS[name] for name in ("qwen3", "kimi", "mistral")},
    "cohere_command4": ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "minimax-m3": ReasoningFormat("<mm:think>", "</mm:think>"),
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
}


def detect_reasoning_parser(template: str) -> str | None:
    return next((name for name, form in DETECTED_FORMATS.items() if form.end in template), None)
