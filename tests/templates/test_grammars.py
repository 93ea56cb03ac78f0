"""The tool-call grammar accepts the calls that each published template writes."""

import pytest

from headrace.text.grammar.tools import Function
from tests.templates.test_formats import FUNCTIONS, WRITERS, cases, choice
from tests.text.grammar.call_grammars import CallGrammar

FREE = [Function(name, {}, False) for name in FUNCTIONS]


def strict_functions(output):
    """Constrained arguments follow the order of the schema, so this lists them as the template does."""
    properties = FUNCTIONS["tide"]["properties"]
    ordered = {key: properties[key] for key in sorted(properties, key=output.find)}
    return [Function("tide", {"properties": ordered}, True), Function("clock", FUNCTIONS["clock"], True)]


def answers(name):
    """Yields each output with calls, from the end of its reasoning on, and the blocks that it stands for."""
    reasoning = choice(name).format.reasoning
    for prompt, output, expected in cases(name):
        thinking = reasoning and reasoning.after(prompt, wanted=True)
        if reasoning and (reasoning.start in output or (thinking and thinking.begun)):
            if reasoning.end not in output:
                continue
            output = output.partition(reasoning.end)[2]
        count = sum(isinstance(block, tuple) for block in expected)
        if count == 1 or (count and choice(name).format.calls[0].separator is not None):
            yield output, expected


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_the_grammar_accepts_the_templates_calls(name, special):
    chat_format = choice(name).format
    optional = CallGrammar(chat_format, FREE, special=special, required=False)
    # A forced answer has no text, not even the empty message that some templates write before a call.
    empty_message = "".join((*chat_format.text_starts[:1], *chat_format.text_ends[:1])) * bool(
        chat_format.message_start
    )
    forced = set()
    for output, expected in answers(name):
        assert optional.accepts(output), output
        if len(expected) == 1 and expected[0][0] != "log.write":
            required = CallGrammar(chat_format, strict_functions(output), special=special)
            assert required.accepts(output.removeprefix(empty_message)), output
            forced.add(expected[0][0])
    assert forced == {"tide", "clock"}
