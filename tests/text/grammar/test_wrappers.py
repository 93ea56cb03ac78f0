"""A request's own grammar applies inside the markers that a format puts around text."""

import pytest

from headrace.core.constraint import Grammar, mask_allows
from headrace.service.chat.tools import answer_grammar, callable_functions
from headrace.service.protocol.call import Conversation, ToolUse
from headrace.text.chat.formats.builtin import FORMATS
from headrace.text.chat.parsers.pieces import Text
from tests.support.parsing import parse


def accepts(grammars, grammar, text):
    constraint = grammars.compiler.compile(grammar).result()
    for token in [*grammars.tokenizer.encode(text, False), grammars.eos]:
        if not mask_allows(constraint.mask(), token):
            return False
        constraint.advance(token)
    return True


@pytest.mark.parametrize("name", ["cohere_command4", "gpt-oss", "inkling", "kimi_k3", "muse"])
def test_a_regex_describes_the_text_between_the_markers(grammars, name):
    chat_format = FORMATS[name]
    grammar = answer_grammar(chat_format, [], ToolUse(), Grammar("regex", "[a-z]{3}"))
    wrapped = f"{chat_format.message_start}{chat_format.text_starts[0]}%s{chat_format.text_ends[0]}"
    assert accepts(grammars, grammar, wrapped % "red") and parse(wrapped % "red", name) == [Text("red")]
    assert not accepts(grammars, grammar, wrapped % "green")
    # A prompt may have opened a wrapper, but the parser needs the header of a message.
    assert accepts(grammars, grammar, "red") == (not chat_format.message_start)


def test_the_schema_of_an_optional_tool_is_never_refused(grammars):
    parameters = {"type": "list", "properties": 1, "$ref": "#/none"}
    conversation = Conversation(messages=[], tools=[{"function": {"name": "f", "parameters": parameters}}])
    grammar = answer_grammar(FORMATS["glm47"], callable_functions(conversation), ToolUse(parallel=False), None)
    assert accepts(grammars, grammar, "<tool_call>f<arg_key>a</arg_key><arg_value>b</arg_value></tool_call>")
