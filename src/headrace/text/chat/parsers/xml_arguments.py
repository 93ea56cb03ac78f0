"""What the grammar of Qwen3-Coder's tool arguments shares with their parser."""

import json
from typing import Any

from headrace.text.chat.parsers.argument_types import ValueSchema

FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "</parameter>"


def format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parse_value(text: str, types: set[str]) -> Any:
    return json.loads(ValueSchema({"type": list(types)}, {}).to_json(text))
