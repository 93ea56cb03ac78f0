from typing import get_args

import pytest

from headrace.config.flags import parse_launch_args
from headrace.config.model_args import ReasoningParser, ToolCallParser
from headrace.core.errors import LaunchError
from headrace.text.chat.formats.names import REASONING_PARSERS, TOOL_CALL_PARSERS


def test_the_flags_offer_exactly_the_parsers_that_exist():
    assert set(get_args(ToolCallParser)) == {"auto", "response_template", *TOOL_CALL_PARSERS}
    assert set(get_args(ReasoningParser)) == {"auto", "none", "response_template", *REASONING_PARSERS}


@pytest.mark.parametrize("flag", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_says_what_to_do(flag):
    with pytest.raises(LaunchError, match="leave the flag out"):
        parse_launch_args({"model_path": "any", flag: "ergo"})
