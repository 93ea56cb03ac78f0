"""The names of the tool-call formats, their markers, and their detection in a chat template."""

import re
from typing import Final, Literal

from msgspec import Struct

from headrace.text.chat.formats.builtin import FORMATS
from headrace.text.chat.formats.description import ChatFormat
from headrace.text.chat.formats.writer import write_calls
from headrace.text.chat.parsers import gemma_arguments as gemma
from headrace.text.chat.parsers import values
from headrace.text.chat.parsers.pieces import ToolCall

FormatName = Literal[
    "hermes", "llama3", "mistral", "pythonic", "qwen3_coder", "gemma4", "glm", "granite", "lfm2", "nemotron",
    "deepseekv3", "deepseekv31", "harmony",
]  # fmt: skip

NAME: Final = values.NAME

HERMES_OPEN, HERMES_CLOSE = "<tool_call>", "</tool_call>"
LLAMA_TAG, LLAMA_NAMED, LLAMA_TYPED = "<|python_tag|>", '{"name"', '{"type": "function"'
MISTRAL_CALLS, MISTRAL_ID, MISTRAL_ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
PYTHON_OPEN, PYTHON_CLOSE = "<|python_start|>", "<|python_end|>"
GEMMA_OPEN, GEMMA_CALL, GEMMA_CLOSE = "<|tool_call>", "call:", "<tool_call|>"
GRANITE_CALLS = "<|tool_call|>"
LFM2_OPEN, LFM2_CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"
NEMOTRON_OPEN, NEMOTRON_CLOSE = "<TOOLCALL>", "</TOOLCALL>"
CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, CALL_SEPARATOR = _DEEPSEEK_MARKERS = tuple(
    f"<\N{FULLWIDTH VERTICAL LINE}tool▁{name}\N{FULLWIDTH VERTICAL LINE}>"
    for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
FENCE_OPEN, FENCE_CLOSE = "```json", "```"


class ToolFormat(Struct, frozen=True):
    name: FormatName
    special: tuple[str, ...]  # the markers that a tokenizer may hold as special tokens

    @property
    def chat_format(self) -> ChatFormat:
        return FORMATS["glm45" if self.name == "glm" else self.name]

    def write(self, calls: list[ToolCall]) -> str:
        return write_calls(self.chat_format.calls[0], calls)


_GLM_MARKERS: Final = (HERMES_OPEN, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", HERMES_CLOSE)

HERMES: Final = ToolFormat("hermes", (HERMES_OPEN, HERMES_CLOSE))

# Keyed by the values of `--tool-call-parser`.
TOOL_FORMATS: Final = {
    **dict.fromkeys(("hermes", "qwen", "qwen25"), HERMES),
    "llama3": ToolFormat("llama3", (LLAMA_TAG,)),
    "mistral": ToolFormat("mistral", (MISTRAL_CALLS, MISTRAL_ID, MISTRAL_ARGS)),
    "pythonic": ToolFormat("pythonic", (PYTHON_OPEN, PYTHON_CLOSE)),
    "qwen3_coder": ToolFormat("qwen3_coder", HERMES.special),
    "gemma4": ToolFormat("gemma4", (GEMMA_OPEN, gemma.QUOTE, GEMMA_CLOSE)),
    **dict.fromkeys(("glm", "glm45", "glm47"), ToolFormat("glm", _GLM_MARKERS)),
    "granite": ToolFormat("granite", (GRANITE_CALLS,)),
    "lfm2": ToolFormat("lfm2", (LFM2_OPEN, LFM2_CLOSE)),
    "nemotron": ToolFormat("nemotron", (NEMOTRON_OPEN, NEMOTRON_CLOSE)),
    "deepseekv3": ToolFormat("deepseekv3", _DEEPSEEK_MARKERS),
    "deepseekv31": ToolFormat("deepseekv31", _DEEPSEEK_MARKERS),
}

# The regexes that detect a tool-call format in a chat template's source. The first match wins. An entry with None
# recognizes a format that has no parser, and keeps a later pattern from mistaking it for another format.
_TEMPLATE_PATTERNS: Final = (
    ("qwen3_coder", r"(?s)<tool_call>(\\n|\s)*<function=.*<parameter="),
    ("glm", r"(?s)<tool_call>.*<arg_key>.*<arg_value>"),
    # These are other XML formats, which use the same outer markers as Hermes.
    (None, r"<function=|<arg_key>"),
    ("gemma4", r"<\|tool_call>call:"),
    # Some of LFM2's templates list the tools, but do not write calls.
    ("lfm2", r'<\|tool_call_start\|>\[|<\|tool_list_start\|>|"List of tools: \["'),
    ("granite", r"<\|tool_call\|> followed by a JSON list"),
    ("nemotron", NEMOTRON_OPEN),
    ("mistral", r"\[TOOL_CALLS\]"),
    ("qwen", r"<tool_call>"),
    ("pythonic", r"<\|python_start\|>|\[func_name1\(|(?i:python list of (function )?calls)"),
    ("llama3", r'<\|python_tag\|>|"parameters": '),
    # This is DeepSeek's original template, which its Qwen and Llama distillations also use.
    (None, r"'assistant' and message\['content'\] is none"),
    ("deepseekv3", f"(?s){CALL_SEPARATOR}.*{FENCE_OPEN}"),
    ("deepseekv31", CALL_SEPARATOR),
)


def detect_tool_parser(template: str) -> str | None:
    return next((name for name, pattern in _TEMPLATE_PATTERNS if re.search(pattern, template)), None)
