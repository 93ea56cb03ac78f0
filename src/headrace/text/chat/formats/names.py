"""The values of `--tool-call-parser` and `--reasoning-parser`. They are SGLang's, and a few of our own."""

from typing import Final

from headrace.text.chat.formats.builtin import FORMATS
from headrace.text.chat.formats.description import ChatFormat, ReasoningFormat

_TOOL_ALIASES: Final = {
    "flint": "glm47",
    "gigachat4": "gigachat35",
    "glm": "glm45",
    "granite_toolcall_parser": "qwen3_coder",
    "inkling2": "inkling",
    "ling3": "glm45",
    "mimo": "qwen3_coder",
    "nanbeige": "qwen3_coder",
    "poolside_v1": "glm45",
    "qwen": "hermes",
    "qwen25": "hermes",
    "qwen4": "qwen3_coder",
    "spark25": "glm47",
    "step3p5": "qwen3_coder",
    "step5": "qwen3_coder",
    "trinity": "hermes",
}
TOOL_CALL_PARSERS: Final[dict[str, ChatFormat]] = FORMATS | {
    alias: FORMATS[name] for alias, name in _TOOL_ALIASES.items()
}

_THINK: Final = (
    "qwen3", "deepseek-v3", "deepseek-v4", "deepseek-v41", "dots", "flint", "gigachat4", "glm45",
    "granite_thinking_parser", "hunyuan", "interns1", "iquest_q1", "kimi_k2", "ling3", "mimo", "nanbeige", "nemotron_3",
    "poolside_v1", "qwen4", "xing4_0",
)  # fmt: skip
_ALWAYS_THINK: Final = (
    "deepseek-r1", "gigachat35", "minimax", "minimax-append-think", "qwen3-thinking", "step3", "step3p5", "step5",
)  # fmt: skip
# If several names have the same markers, the first is reported for a template that has them.
REASONING_PARSERS: Final[dict[str, ReasoningFormat]] = {
    **dict.fromkeys(_THINK, ReasoningFormat()),
    **dict.fromkeys(_ALWAYS_THINK, ReasoningFormat(always=True)),
    "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    **{name: each.reasoning for name, each in FORMATS.items() if each.reasoning},
}
