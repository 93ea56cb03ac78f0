"""Each published template gets a format that reads back what the template writes, however the output is split.

What a template writes is judged here from tables of its markers, and with other conversations than the launch uses.
"""

import json
import re
from functools import cache

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

from headrace.core.errors import InvalidRequestError
from headrace.text.chat.formats import choice as choosing
from headrace.text.chat.formats.choice import choose_format
from headrace.text.chat.formats.writer import write_calls
from headrace.text.chat.parsers.answer import create_parser
from headrace.text.chat.parsers.pieces import Reasoning, Text, ToolCall, blocks
from tests.templates.corpus import NAMES, load, source

# The markers at which a model stops, in all these families.
STOP_TOKENS = """<|im_end|> <|eot_id|> <|eom_id|> </s> <|END_OF_TURN_TOKEN|> <|START_OF_TURN_TOKEN|> <seed:eos>
<|ifm|im_end|> <|end_of_msg|> <end_of_sentence> [e~[ <SPECIAL_12> <sep> <\uff5cend▁of▁sentence\uff5c> <turn|>
<|tool_response> <|end_of_text|> <|role_end|> <|eot|> <|call|> <|return|> </assistant> <\uff5chy_eos:opensource\uff5c>
<|content_model_end_sampling|> <|calls|> <end_of_turn> <|assistant_end|>"""
# GigaChat's separator, and the `<|end|>` of Phi and Apriel, stop a model only in some places.
STOP = re.compile("|".join(map(re.escape, STOP_TOKENS.split())) + r"|<\|message_sep\|>\n\n$|<\|end\|>\n")
# These templates' generation prompts have text after the assistant's header that a rendered turn lacks.
HEADERS = {
    "Apriel-1.6-15b-Thinker-fixed": "<|begin_assistant|>\n",
    "CohereForAI-c4ai-command-r-plus-tool_use": "<|CHATBOT_TOKEN|>",
}
# Each pair of reasoning markers, by a text that identifies it in a template's source.
REASONING_MARKERS = {
    "</think>": ("<think>", "</think>"),
    "</seed:think>": ("<seed:think>", "</seed:think>"),
    "</mm:think>": ("<mm:think>", "</mm:think>"),
    "<ifm|think>": ("<ifm|think>", "</ifm|think>"),
    "<|END_THINKING|>": ("<|START_THINKING|>", "<|END_THINKING|>"),
    "<|inner_suffix|>": ("<|inner_prefix|>", "<|inner_suffix|>"),
    "[/THINK]": ("[THINK]", "[/THINK]"),
    "<|channel>thought": ("<|channel>thought", "<channel|>"),
    "<|channel|>analysis": ("<|channel|>analysis<|message|>", "<|end|>"),
    "assistant<|think|>": ("<|think|>", "<|end|>"),
    "<|content_thinking|>": ("<|content_thinking|>", "<|end_message|>"),
    "to=self": ("to=self<|message|>", "<|eom|>"),
    "[BEGIN FINAL RESPONSE]": ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    "<|end_of_msg|>": ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    ":opensource": ("<think:opensource>", "</think:opensource>"),
}
# These list tools and write no calls. The value is a call as their models write it.
TAUGHT_CALLS = {
    "LFM2-8B-A1B": '<|tool_call_start|>[tide(port="Brest")]<|tool_call_end|>',
    "LFM2.5-Instruct": '<|tool_call_start|>[tide(port="Brest")]<|tool_call_end|>',
    "ibm-granite-granite-3.3-2B-Instruct": '<|tool_call|>[{"name": "tide", "arguments": {"port": "Brest"}}]',
}
# These put a string in quotes without escaping it, so no parser could read a string that has those quotes.
UNESCAPED = {"LFM2.5-8B-A1B": "'", "LFM2.5-VL": '"'}
# Inference refuses these, so they depend on a built-in format.
NEED_BUILT_IN = {"MiniMax-M3", "openbmb-MiniCPM5-1B", "thinkingmachines-Inkling"}

QUESTION = {"role": "user", "content": "When can I sail?"}
THOUGHT, ANSWER = "Tides first; 2 < 3.", "Let me look, [one] moment."
CALLS = [
    ("tide", {"port": "Brest", "days": 2, "zip": "29200"}),
    ("log.write", {"entry": "if a < b:\n    x = {'ü': \"日\"}", "meta": {"ok": True, "tags": ["n", "7"]}, "x": -1.5}),
    ("clock", {}),
]
NUMBER, STRING = ({"type": kind, "description": "It"} for kind in ("number", "string"))
MEMBERS = {"ok": {"type": "boolean"}, "tags": {"type": "array", "items": STRING}}
META = {"type": "object", "description": "It", "properties": MEMBERS, "additionalProperties": STRING}
PROPERTIES = {
    "tide": {"port": STRING, "days": {"type": "integer", "description": "It"}, "zip": STRING},
    "log.write": {"entry": STRING, "meta": META, "x": NUMBER},
    "clock": {},
}
FUNCTIONS = {name: {"type": "object", "properties": each, "required": []} for name, each in PROPERTIES.items()}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A sailor's aid", "parameters": schema}}
    for name, schema in FUNCTIONS.items()
]


@cache
def choice(name):
    return choose_format(load(name))


def reasoning_markers(name):
    return next((markers for sign, markers in REASONING_MARKERS.items() if sign in source(name)), None)


def render(name, *messages, think=True):
    switches = {"enable_thinking": think, "thinking": think}
    try:
        return load(name).render(
            [QUESTION, *messages], tools=TOOLS, add_generation_prompt=not messages, template_kwargs=switches
        )
    except InvalidRequestError:
        return ""


def generation(name, text="", thought=None, calls=()):
    """Returns the prompt, and what a model would write after it to give this answer."""
    tool_calls = [
        {"id": f"sail0000{index}", "type": "function", "function": {"name": function, "arguments": arguments}}
        for index, (function, arguments) in enumerate(calls)
    ]
    whole = render(name, {"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": tool_calls})
    whole = whole.rpartition(QUESTION["content"])[2]
    on, off = (render(name, think=think).rpartition(QUESTION["content"])[2] for think in (True, False))
    start, end = reasoning_markers(name) or ("\0", "\0")
    if name in HEADERS:
        prompt, _, output = whole.partition(HEADERS[name])
        prompt = on if thought and thought in output else prompt
    else:
        # A rendered turn may have the empty reasoning of a prompt that turns reasoning off, or no markers at all.
        prompts = sorted((on, off, on.rpartition(start)[0], on.rpartition(end)[0]), key=len, reverse=True)
        prompt = next(each for each in prompts if whole.startswith(each))
        output = whole.removeprefix(prompt)
        if output.lstrip().startswith(end):
            prompt, output = prompt + end, output.lstrip().removeprefix(end)
        elif prompt.rstrip().endswith(start) and end not in output:
            prompt += end
    return prompt, STOP.split(output)[0]


def parse(name, prompt, chunks, chat_format=None):
    chat_format = chat_format or choice(name).format
    thinking = chat_format.reasoning and chat_format.reasoning.after(prompt, wanted=True)
    parser = create_parser(chat_format, thinking, FUNCTIONS)
    return blocks([*(piece for chunk in chunks for piece in parser.feed(chunk)), *parser.finish("", cut_short=False)])


def plain(parsed):
    values = [(each.name, json.loads(each.arguments)) if isinstance(each, ToolCall) else each for each in parsed]
    return [each if isinstance(each, tuple) else type(each)(each.text.strip()) for each in values]


def cases(name):
    """Yields each answer that the template can write as one generation: its prompt, output and expected blocks."""
    entry = CALLS[1][1]["entry"].replace(UNESCAPED.get(name, "\0"), "")
    every = [CALLS[0], (CALLS[1][0], CALLS[1][1] | {"entry": entry}), CALLS[2]]
    answers = [("", None, [call]) for call in every]
    answers += [("", THOUGHT, every), (ANSWER, THOUGHT, every[:1]), (ANSWER, THOUGHT, []), (ANSWER, None, [])]
    for text, thought, calls in answers:
        if calls and name not in WRITERS:
            continue
        prompt, output = generation(name, text, thought if reasoning_markers(name) else None, calls)
        # A template may drop the reasoning, the text or the later calls, and may put the text after the calls.
        expected = [(output.find(THOUGHT), Reasoning(THOUGHT)), (output.find(ANSWER), Text(ANSWER))]
        expected += [(output.find(call[0]), call) for call in calls]
        if len(calls) == 1 and not text:
            assert calls[0][0] in output
        yield prompt, output, [block for at, block in sorted(expected, key=lambda each: each[0]) if at >= 0]


CHATTING = [name for name in NAMES if QUESTION["content"] in render(name)]
_CALLING = {"role": "assistant", "content": "", "tool_calls": [{"id": "sail00000", "type": "function", "function": {
    "name": "tide", "arguments": {"port": "Brest"}}}]}  # fmt: skip
WRITERS = [name for name in CHATTING if "Brest" in render(name, _CALLING)]


def test_no_template_that_reads_calls_goes_unnoticed():
    # DeepSeek's original template writes calls only if `content` is null. A test below covers it.
    unnoticed = {name for name in NAMES if "tool_calls" in source(name)} - set(WRITERS)
    assert unnoticed <= {"deepseek-ai-DeepSeek-R1-Distill-Llama-8B"}


def test_deepseeks_original_template_gets_its_own_calls_and_hermess():
    name = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"
    own = generation("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", calls=CALLS)[1]
    assert plain(parse(name, "", [own])) == CALLS
    assert plain(parse(name, "", ['<tool_call>{"name": "clock", "arguments": {}}</tool_call>'])) == CALLS[2:]


@pytest.mark.parametrize("name", WRITERS)
def test_inference_alone_reads_a_template_as_it_would_an_unseen_one(name, monkeypatch):
    monkeypatch.setattr(choosing, "FORMATS", {})
    monkeypatch.setattr(choosing, "REASONING_PARSERS", {})
    monkeypatch.setattr(choosing.instructions, "named_format", lambda _: None)
    monkeypatch.setattr(choosing.instructions, "marked_format", lambda _: None)
    inferred = choose_format(load(name))
    assert (inferred.tools_refusal is not None) == (name in NEED_BUILT_IN)
    for prompt, output, expected in () if inferred.tools_refusal else cases(name):
        assert plain(parse(name, prompt, [output], inferred.format)) == expected, output


def test_all_templates_that_write_calls_take_tools():
    refusing = [name for name in WRITERS if choice(name).tools_refusal]
    assert len(WRITERS) >= 63
    assert not refusing


@pytest.mark.parametrize("name", CHATTING)
def test_a_turn_parses_back(name):
    assert (choice(name).tool_call_parser is not None) == (name in WRITERS or name in TAUGHT_CALLS)
    for prompt, output, expected in cases(name):
        assert plain(parse(name, prompt, [output])) == expected, output


@pytest.mark.parametrize("name", CHATTING)
def test_the_result_is_the_same_wherever_the_output_is_split(name):
    for prompt, output, _ in cases(name):
        whole = parse(name, prompt, [output])
        assert parse(name, prompt, output) == whole
        for at in range(1, len(output)):
            assert parse(name, prompt, [output[:at], output[at:]]) == whole, (output[:at], output[at:])


@pytest.mark.parametrize("name", TAUGHT_CALLS)
def test_a_format_that_only_the_instructions_teach(name):
    assert plain(parse(name, "", [TAUGHT_CALLS[name]])) == [("tide", {"port": "Brest"})]


@pytest.mark.parametrize("name", CHATTING)
def test_reasoning_markers_get_their_parser(name):
    reasoning = choice(name).format.reasoning
    assert (reasoning and reasoning.markers) == reasoning_markers(name)
    assert (choice(name).reasoning_parser is None) == (reasoning is None)


@pytest.mark.parametrize("name", sorted(set(NAMES) - set(CHATTING)))
def test_a_template_that_takes_no_chat_has_no_format(name):
    assert (choice(name).tool_call_parser, choice(name).tools_refusal) == (None, None)


@pytest.mark.parametrize(("effort", "end"), [("medium", "</ifm|think_fast>"), ("low", "</ifm|think_faster>")])
def test_reasoning_markers_that_depend_on_the_effort(effort, end):
    prompt = load("IFM-K2-Horizon").render([QUESTION], template_kwargs={"reasoning_effort": effort})
    assert parse("IFM-K2-Horizon", prompt, [THOUGHT, end, ANSWER]) == [Reasoning(THOUGHT), Text(ANSWER)]


@pytest.mark.parametrize("name", WRITERS)
def test_the_form_that_is_written_agrees_with_the_template(name):
    form = choice(name).format.calls[0]
    assert not STOP.search(write_calls(form, [ToolCall("clock", "{}")]))
    assert form.separator is not None or "clock" not in generation(name, calls=CALLS[::2])[1]


@pytest.mark.parametrize(
    ("name", "model_type"),
    [("Qwen-Qwen3-0.6B", "qwen3"), ("Qwen3.5-4B", "qwen3_5"), ("google-gemma-4-31B-it", "gemma4")],
)
def test_the_response_templates_that_transformers_has(name, model_type):
    (declared,) = [each for types, each in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types]
    chosen = choose_format(load(name), declared)
    assert chosen.tool_call_parser == chosen.reasoning_parser == "response_template"
    for prompt, output, expected in cases(name):
        assert plain(parse(name, prompt, output, chosen.format)) == expected, output


@pytest.mark.parametrize(
    ("name", "tool_flag", "reasoning_flag"),
    [
        ("GLM-4.6", "glm", "glm45"),
        ("GigaChat3-10B-A1.8B", "gigachat3", "auto"),
        ("IFM-K2-Horizon", "k2_horizon", "k2_horizon"),
        ("Kimi-K2-Thinking", "kimi_k2", "kimi_k2"),
        ("MiniMax-M2", "minimax-m2", "minimax-append-think"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "qwen3_coder", "nemotron_3"),
        ("Spark2.5", "spark25", "qwen3"),
        ("StepFun3.5-Flash", "step3p5", "step3p5"),
        ("deepseek-ai-DeepSeek-V4", "deepseekv4", "deepseek-v4"),
        ("inclusionai-ling-3.0-flash", "ling3", "ling3"),
        ("poolside-Laguna-S-2.1", "poolside_v1", "poolside_v1"),
        ("thinkingmachines-Inkling-2-Small", "inkling2", "inkling"),
    ],
)
def test_sglangs_names_fit_their_templates(name, tool_flag, reasoning_flag, caplog):
    assert choose_format(load(name), None, tool_flag, reasoning_flag).tool_call_parser == tool_flag
    assert not caplog.text
