import copy
import json
import time

import pytest
from transformers import AutoTokenizer

from headrace.core.errors import InvalidRequestError, LaunchError
from headrace.text.chat import jinja
from headrace.text.chat.template import ChatTemplate, load_chat_template
from headrace.text.tokenizer import load_tokenizer

LLAMA3_STYLE = """\
{{- bos_token }}
{%- if tools is not none %}
    {%- for tool in tools %}{{ tool | tojson(indent=4) }}{% endfor %}
{%- endif %}
{% for turn in messages %}
    {{- '<|start_header_id|>' + turn.role + '<|end_header_id|>\\n\\n' }}
    {%- if 'tool_calls' in turn %}
        {{- turn.tool_calls[0].function.arguments | tojson }}
    {%- else %}
        {{- turn.content | trim }}
    {%- endif %}
<|eot_id|>
{%- endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>

{% endif %}
"""

QWEN_STYLE = """\
{%- set state = namespace(last_user=0) %}
{%- for turn in messages[::-1] %}
    {%- if turn.role != 'user' %}{% continue %}{% endif %}
    {%- set state.last_user = messages | length - loop.index %}{% break %}
{%- endfor %}
{%- if tools %}<tools>{{ tools | map('tojson') | join('\\n') }}</tools>{% endif %}
{%- for turn in messages %}
<|im_start|>{{ turn.role }}
    {% if turn.reasoning_content and loop.index0 > state.last_user %}
<think>{{ turn.reasoning_content }}</think>
    {% endif %}
    {% generation %}{{ turn.content }}{% endgeneration %}
    {%- for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}
"""

MISTRAL_STYLE = """\
{{ bos_token }}{% for turn in messages if turn.role in ('user', 'assistant') %}
{% if loop.first and turn.role != 'user' %}{{ raise_exception('The user speaks first.') }}{% endif %}
{% if turn.role == 'user' %}[INST] {{ turn.content }} [/INST]{% else %} {{ turn.content + eos_token }}{% endif %}
{% endfor %}"""

USER = {"role": "user", "content": "Weather in Zürich?\n\n1. <b>now</b> & 😀"}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "°C <now>", "parameters": {}}}]
SYSTEM = {"role": "system", "content": " Be brief. "}
PREFILL = {"role": "assistant", "content": "It is "}


def tool_turns(arguments, content=""):
    call = {"id": "call1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [USER, {"role": "assistant", "content": content, "tool_calls": [call]}, {"role": "tool", "content": "21"}]


@pytest.fixture(params=["smollm", "llama3", "qwen", "mistral"])
def folder(request, smollm, smollm_copy, sentencepiece):
    if request.param == "smollm":
        return smollm
    if request.param == "qwen":
        return str(smollm_copy(chat_template=QWEN_STYLE))
    return str(sentencepiece(chat_template=LLAMA3_STYLE if request.param == "llama3" else MISTRAL_STYLE))


def test_prompts_are_token_for_token_those_of_transformers(folder):
    template, tokenizer = load_chat_template(folder, None), load_tokenizer(folder)
    reference = AutoTokenizer.from_pretrained(folder)
    for messages, options, kwargs in [
        ([USER], {}, {}),
        ([SYSTEM, USER, PREFILL, USER], {}, {"enable_thinking": False}),
        ([USER, PREFILL | {"reasoning": "Hm."}], {"add_generation_prompt": False}, {}),
        ([USER, PREFILL], {"add_generation_prompt": False, "continue_final_message": True}, {}),
        (tool_turns({"city": "Zürich", "a": 1}), {"tools": TOOLS}, {}),
    ]:
        options = {"add_generation_prompt": True} | options
        prompt = template.render(messages, **options, template_kwargs=kwargs)
        assert prompt == reference.apply_chat_template(messages, tokenize=False, **options, **kwargs)
        expected = reference.apply_chat_template(messages, return_dict=False, **options, **kwargs)
        assert tokenizer.encode(prompt, add_special_tokens=False) == expected


def test_wire_forms_render_like_plain_messages(folder):
    template = load_chat_template(folder, None)
    plain = [SYSTEM, *tool_turns({"city": "Zürich"})]
    parts = [
        turn | {"content": [{"type": "text", "text": text} for text in turn["content"].split("\n")]} for turn in plain
    ]
    nulls = [SYSTEM | {"tool_calls": None}, *tool_turns('{"city": "Z\\u00fcrich"}', content=None)]
    untouched = copy.deepcopy(nulls)
    assert template.render(parts) == template.render(nulls, tools=[]) == template.render(plain)
    assert template.render(tool_turns("")) == template.render(tool_turns({}))
    assert nulls == untouched


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(sentencepiece):
    folder = str(sentencepiece(chat_template=MISTRAL_STYLE))
    tokenizer, prompt = load_tokenizer(folder), load_chat_template(folder, None).render([USER])
    assert tokenizer.encode("red").count(1) == tokenizer.encode(prompt, add_special_tokens=False).count(1) == 1


def test_continuing_needs_no_other_option(smollm):
    assert load_chat_template(smollm, None).render([USER, PREFILL], continue_final_message=True).endswith("\nIt is ")


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one"),
        ([{"content": "hi"}], {}, r"messages\[0\] must be an object with a role"),
        ([USER, {"role": "user", "content": [{"type": "image_url"}]}], {}, r"messages\[1\].content\[0\].*image_url"),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, r"content\[0\].text"),
        ([{"role": "user", "text": "hi"}], {}, r"messages\[0\] .* no content"),
        ([USER, {"role": "user", "content": None}], {}, r"messages\[1\] .* no content"),
        ([{"role": "user", "content": 7}], {}, "string or a list"),
        ([{"role": "assistant", "tool_calls": [{}]}], {}, r"tool_calls\[0\] must be an object with a function"),
        ([{"role": "user", "content": [{"type": "thinking", "thinking": "Hm."}]}], {}, "only an assistant's"),
        ([{"role": "user", "content": [{"type": "document", "source": {"type": "url"}}]}], {}, "other than text"),
        ([PREFILL], {}, "The user speaks first"),
        ([USER, SYSTEM], {"continue_final_message": True}, "continue_final_message"),
    ],
)
def test_bad_messages_are_refused_by_name(sentencepiece, messages, options, cause):
    template = load_chat_template(str(sentencepiece(chat_template=MISTRAL_STYLE)), None)
    with pytest.raises(InvalidRequestError, match=cause) as raised:
        template.render(messages, **options)
    assert raised.value.field == "messages"


def test_template_kwargs_cannot_replace_the_request(smollm):
    with pytest.raises(InvalidRequestError, match="chat_template_kwargs may not set messages"):
        load_chat_template(smollm, None).render([USER], template_kwargs={"messages": []})


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.pop() }}",
        "{{ [].pop.__self__.a }}",
        "{{ 9**(9**9) }}",
        "{{ 10**11 * 'a' }}",
        "{{ 1 // 0 }}",
    ],
)
def test_a_template_stays_in_its_sandbox(sentencepiece, source):
    with pytest.raises(InvalidRequestError, match="refused these messages"):
        load_chat_template(str(sentencepiece(chat_template=source)), None).render([USER])


def each_turn(body):
    return "{% for turn in messages %}" + body + "{% endfor %}"


TEXT = "{{ turn.content }}"
ANY_PARTS = "{% if turn.content is string %}" + TEXT + "{% else %}{% for part in turn.content %}"
ANY_BLOCKS = "{% if turn.content is string %}" + TEXT + "{% else %}{% for block in turn.content.blocks %}"
UNUSUAL_TEMPLATES = {
    "its own list": (
        "{% set seen = [] %}" + each_turn("{% set _ = seen.append(turn.content) %}") + "{{ seen.pop(1) }}{{ seen }}",
        "b['a', 'c']",
    ),
    "a generator": ("{{ messages | map(attribute='content') | tojson }}", '["a", "b", "c"]'),
    "always tools": ("{{ tools | length }}" + each_turn(TEXT), "0abc"),
    "functions": ("{{ functions + datetime[:2] }}" + each_turn(TEXT), "[]20abc"),
    "only parts": (each_turn("{{ turn.content[0].text }}"), "abc"),
    "text arguments": (
        each_turn(TEXT + "{% for call in turn.tool_calls %}{{ '' + call.function.arguments }}{% endfor %}"),
        'ab{"x": 1}c',
    ),
    "printed arguments": (
        each_turn(TEXT + "{% for call in turn.tool_calls %}{{ call.function.arguments }}{% endfor %}"),
        'ab{"x": 1}c',
    ),
    "always reasoning": (
        each_turn("{% if turn.role == 'assistant' %}{{ turn.reasoning_content + ':' }}{% endif %}" + TEXT),
        "aHm:bc",
    ),
    "reasoning": (each_turn("{{ turn.reasoning }}" + TEXT), "aHmbc"),
    "tool_plan": (each_turn("{{ turn.tool_plan }}" + TEXT), "aHmbc"),
    "thinking parts": (each_turn(ANY_PARTS + "{{ part.thinking }}{{ part.text }}{% endfor %}{% endif %}"), "aHmbc"),
    "blocks": (each_turn(ANY_BLOCKS + "{{ block.text }}{% endfor %}{% endif %}"), "aHmbc"),
    "no reasoning": (each_turn(TEXT), "abc"),
}


@pytest.mark.parametrize("name", UNUSUAL_TEMPLATES)
def test_a_template_gets_its_inputs_in_the_form_that_it_reads(name):
    source, expected = UNUSUAL_TEMPLATES[name]
    template = ChatTemplate({"default": source}, {})
    answer = tool_turns({"x": 1}, content="b")[1] | {"reasoning_content": "Hm"}
    messages = [{"role": "user", "content": "a"}, answer, {"role": "tool", "content": "c"}]
    assert template.render(messages) == template.render(messages) == expected


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        *((blank, {}) for blank in ("", " ", "null", None)),
        *((text, {"invalid_arguments": text}) for text in ('{"port": "Br', "[1, 2]", "7", '{"a": "\\ud800"}')),
        ([1], {"invalid_arguments": "[1]"}),
        ('"Brest"', {"invalid_arguments": "Brest"}),
        (json.dumps('{"a": 1}'), {"a": 1}),
    ],
)
def test_the_arguments_of_an_earlier_call_are_always_an_object(arguments, shown):
    source = each_turn("{% for call in turn.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}")
    assert json.loads(ChatTemplate({"default": source}, {}).render(tool_turns(arguments))) == shown


def test_parts_that_hold_text_become_text():
    text = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    question = [
        {"type": "search_result", "title": "Tides", "source": "almanac", "content": text},
        {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "c"}},
        {"type": "document", "context": "Old", "source": {"type": "content", "content": text}},
    ]
    answer = [
        {"type": "thinking", "thinking": "d", "signature": "x"},
        {"type": "thinking", "thinking": text},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "refusal", "refusal": "No."},
    ]
    template = ChatTemplate({"default": each_turn("({{ turn.reasoning_content }})" + TEXT)}, {})
    prompt = template.render([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])
    assert prompt == "()Title: Tides\nSource: almanac\na\nb\nTitle: Notes\nc\nContext: Old\na\nb(d\na\nb)No."


def test_a_template_that_never_finishes_is_probed_once(monkeypatch):
    monkeypatch.setattr(jinja, "MAX_RENDER_SECONDS", 0.01)
    with pytest.raises(LaunchError, match="does not finish"):
        ChatTemplate({"default": "{% for _ in range(99999) %}" * 2 + "{% endfor %}" * 2}, {})


def test_a_template_can_read_the_date(sentencepiece):
    template = load_chat_template(str(sentencepiece(chat_template="{{ strftime_now('%Y') }}")), None)
    assert time.strftime("%Y") <= template.render([USER]) <= time.strftime("%Y")


def test_where_templates_are_found(sentencepiece):
    folder = sentencepiece()

    def rendered(**options):
        return load_chat_template(str(folder), None).render([USER], **options)

    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "processor"}))
    assert rendered() == "processor"
    sentencepiece(chat_template=[{"name": name, "template": name} for name in ("rag", "tool_use", "default")])
    assert (rendered(), rendered(tools=TOOLS)) == ("default", "tool_use")
    (folder / "chat_template.jinja").write_text("file")
    assert (rendered(), rendered(tools=TOOLS)) == ("file", "file")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tool file")
    assert (rendered(), rendered(tools=TOOLS)) == ("file", "tool file")


@pytest.mark.parametrize("source", [None, "{% if %}", 7])
def test_a_model_without_a_usable_template_launches_and_refuses_chat(sentencepiece, source):
    template = load_chat_template(str(sentencepiece(chat_template=source)), None)
    with pytest.raises(InvalidRequestError, match=r"no usable chat template.*--chat-template"):
        template.render([USER])


def test_an_override_saved_on_windows_works_like_a_clean_one(sentencepiece, tmp_path):
    folder = str(sentencepiece(chat_template=LLAMA3_STYLE))
    expected = load_chat_template(folder, None).render([USER])
    sentencepiece(chat_template="unused")
    (tmp_path / "mine.jinja").write_text(LLAMA3_STYLE, encoding="utf-8-sig", newline="\r\n")
    assert load_chat_template(folder, str(tmp_path / "mine.jinja")).render([USER]) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "holds no Jinja"), (b"\xff\xfe", "UTF-8"), (b"\n{% for in messages %}", "Line 2")],
)
def test_a_bad_override_stops_the_launch(smollm, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "mine.jinja").write_bytes(content)
    with pytest.raises(LaunchError, match=f"^--chat-template: .*{cause}"):
        load_chat_template(smollm, str(tmp_path / "mine.jinja"))
