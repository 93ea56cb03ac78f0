from typing import get_args

from headrace.config.model_args import ReasoningParser, ToolCallParser
from headrace.text.chat.parsers.reasoning import REASONING_FORMATS
from headrace.text.chat.parsers.tool_formats import TOOL_FORMATS


def test_the_flags_offer_exactly_the_parsers_that_exist():
    assert set(get_args(ToolCallParser)) == {"auto", "gpt-oss", *TOOL_FORMATS}
    assert set(get_args(ReasoningParser)) == {"auto", "none", *REASONING_FORMATS}
