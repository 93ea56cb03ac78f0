"""Random conversations that the chat API allows, and the properties that their prompts must have with any template.

Every text, argument, tool name and parameter is a unique word, so a prompt shows what it lost or moved.
"""

import copy
import json
import random
import re
from itertools import count, pairwise, takewhile

from msgspec.structs import replace
from transformers.utils.chat_template_utils import render_jinja_template

from headrace.service.chat.rendering import Renderer
from headrace.service.protocol.call import Conversation
from headrace.text.chat.message import normalize_messages
from headrace.text.chat.roles import replace_role
from headrace.text.chat.tool_turns import NO_RESULT, calls_in_result_order

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
WORD = re.compile(r"w\d+[a-z]")  # The letter is the kind: text, argument, reasoning (h), or tool definition (d).
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"], "additionalProperties": False}
# What Pydantic and Zod emit for ordinary field types.
FIELD_SCHEMAS = [
    {"type": "string", "description": "A port."},
    {"type": "integer", "title": "Days", "minimum": 0},
    {"type": ["string", "null"]},
    {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
    {"oneOf": [POINT, {"type": "string"}], "default": {"x": 1}},
    {"allOf": [{"$ref": "#/$defs/Point"}]},
    {"$ref": "#/$defs/Point"},
    {"type": "array", "items": {"$ref": "#/$defs/Point"}},
    {"type": "array", "items": {}},
    {"type": "array", "prefixItems": [{"type": "string"}, {"type": "number"}], "items": False},
    {"type": "array", "items": [{"type": "string"}, {"type": "number"}]},
    {"type": "object", "additionalProperties": {"type": "number"}},
    {"type": "object", "additionalProperties": True},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"enum": ["a", None]},
    {"const": "a"},
    POINT,
    {},
    True,
]
VALUES = [None, 1.5, True, [], {}, [1, None, {"k": "v"}], {"items": {"k": []}}, 'a "b"\nc']


class Generator:
    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), count()

    def word(self, kind):
        return f"w{next(self._numbers)}{kind}"

    def says(self, role, may_be_empty=True):
        return {"role": role, "content": "" if may_be_empty and self.random.random() < 0.1 else self.word("t")}

    def tool(self):
        properties = {self.word("d"): self.random.choice(FIELD_SCHEMAS) for _ in range(self.random.randrange(4))}
        parameters = {"type": "object", "properties": properties, "$defs": {"Point": POINT}}
        optional = {"description": self.word("d"), "parameters": parameters | self._some({"required": [*properties]})}
        return {"type": "function", "function": {"name": self.word("d")} | self._some(optional, 0.7)}

    def call(self):
        word, pick = self.word("a"), self.random.choice
        whole = json.dumps({"port": word, "more": pick(VALUES)})
        damaged = pick([f'{{"port": "{word}', f'["{word}"]', json.dumps(whole), word, "", "null"])
        function = {
            "name": pick(["tide"] * 6 + ["no such-tool.v2", ""]),
            "arguments": whole if self.random.random() < 0.8 else damaged,
        }
        call_id = pick([f"call_{next(self._numbers)}"] * 4 + ["123456789", "same"])
        return {"id": call_id, "type": "function", "function": function}

    def result(self, call_id):
        return self.says("tool") | {"tool_call_id": call_id}

    def exchange(self, reasons):
        """An assistant's message. If it has calls, it is followed by most of their results, in any order."""
        message = self.says("assistant") | (self._some({"reasoning_content": self.word("h")}) if reasons else {})
        if self.random.random() < 0.4:
            return [message]
        calls = [self.call() for _ in range(self.random.choice([1, 1, 2, 3]))]
        results = [self.result(call["id"]) for call in calls if self.random.random() < 0.85]
        self.random.shuffle(results)
        return [message | self._some({"content": None}) | {"tool_calls": calls}, *results]

    def conversation(self, reasons=True):
        messages = [self.says("system")] if self.random.random() < 0.4 else []
        messages += [self.says("user")] if self.random.random() < 0.8 else []
        for _ in range(self.random.randint(1, 5)):
            role = self.random.choice(["assistant"] * 5 + ["user"] * 4 + ["system", "developer", "tool"])
            if role == "assistant":
                messages += self.exchange(reasons)
            else:
                messages.append(self.result("unknown") if role == "tool" else self.says(role))
        tools = [self.tool() for _ in range(self.random.randrange(3))]
        return Conversation(messages=messages, tools=tools or None)

    def _some(self, fields, probability=0.5):
        return {key: value for key, value in fields.items() if self.random.random() < probability}


def problem_with(prompt, conversation):
    """Says what the prompt lost or moved, or returns None."""
    positions = {found[0]: found.start() for found in reversed(list(WORD.finditer(prompt)))}
    given = WORD.findall(json.dumps([conversation.messages, conversation.tools]))
    if lost := [word for word in given if word not in positions and word[-1] != "h"]:
        return f"lost {lost}"
    # Each step must follow the one before it. Calls may come anywhere up to the last of their results.
    steps, calls, has_begun, previous = [], [], False, None
    for message in conversation.messages:
        has_begun |= message["role"] not in ("system", "developer")
        words = [positions[word] for word in WORD.findall(message["content"] or "")] if has_begun else []
        if message["role"] == previous == "tool":
            steps[-1] += words
        else:
            steps.append(words)
        arguments = WORD.findall(json.dumps(message.get("tool_calls")))
        calls += [(len(steps) - 1, positions[word]) for word in arguments]
        previous = message["role"]
    if any(max(earlier) > min(later) for earlier, later in pairwise(filter(None, steps))):
        return "moved a text"
    for step, position in calls:
        before, after = sum(steps[:step], []), sum(steps[step + 2 :], [])  # noqa: RUF017
        if not max(before, default=-1) < position < min(after, default=len(prompt)):
            return "moved a call"
    return "left a placeholder" if re.search("[0-9a-f]{16}|headrace", prompt) else None


def _has_mismatched_results(prompt, messages):
    """Whether the results of one message's calls come in another order than those calls."""
    for at, message in enumerate(messages):
        calls = message.get("tool_calls", ())
        words = {call["id"]: WORD.findall(call["function"]["arguments"]) for call in calls}
        results = takewhile(lambda later: later["role"] == "tool", messages[at + 1 :])
        pairs = [words.get(each["tool_call_id"], []) + WORD.findall(each["content"]) for each in results]
        positions = sorted((prompt.index(pair[0]), prompt.index(pair[1])) for pair in pairs if len(pair) == 2)
        if len(words) == len(calls) and any(one[1] > other[1] for one, other in pairwise(positions)):
            return True
    return False


def _has_text_after_calls(prompt, messages):
    words = (WORD.findall(json.dumps([each["content"], each.get("tool_calls")])) for each in messages)
    return any(prompt.index(each[0]) > prompt.index(each[1]) for each in words if each[1:] and each[0][-1] == "t")


def reference_prompt(source, conversation):
    """Returns transformers' prompt, or None if it fails or has no way to take the conversation."""
    messages = copy.deepcopy(calls_in_result_order(conversation.messages))
    try:
        for message in messages:
            message["content"] = message["content"] or ""
            for call in message.get("tool_calls", ()):
                function = call["function"]
                function["name"] = function["name"] or "unnamed"
                if isinstance(function["arguments"], str):
                    function["arguments"] = {**json.loads(function["arguments"])}
        options = {"tools": conversation.tools, "add_generation_prompt": True, **SPECIAL_TOKENS}
        return render_jinja_template([messages], chat_template=source, **options)[0][0]
    except Exception:
        return None


def _knows_developer(source):
    return "'developer'" in source or '"developer"' in source


def check_whole(renderer, source, seed):
    """Nothing is lost or moved, and a conversation that transformers renders whole gets the same prompt.

    Returns whether the prompt was compared with that of transformers.
    """
    conversation = Generator(seed).conversation()
    untouched = copy.deepcopy(conversation)
    prompt = renderer.render(conversation)
    assert problem_with(prompt, conversation) is None, (seed, conversation, prompt)
    assert not _has_mismatched_results(prompt, conversation.messages), (seed, conversation, prompt)
    assert conversation == untouched
    roles = {message["role"] for message in conversation.messages}
    # A template may print any role, but the model knows only those that the template names.
    if ("developer" in roles and not _knows_developer(source)) or ("tool" in roles and "tools" not in source):
        return False
    opening = Conversation(messages=[{"role": role, "content": "a"} for role in ("system", "user")])
    if "system" in roles and not reference_prompt(source, replace(opening, tools=conversation.tools)):
        return False
    expected = reference_prompt(source, conversation)
    if expected is None or problem_with(expected, conversation) or {*WORD.findall(prompt)} - {*WORD.findall(expected)}:
        return False
    if NO_RESULT in prompt or _has_text_after_calls(expected, conversation.messages):
        return False
    assert prompt == expected, (seed, conversation)
    return True


def _lost_prefixes(renderer, conversation):
    """Yields the conversation up to each turn of the assistant, if the next turn's prompt does not keep its text."""
    messages = conversation.messages
    turns = [at for at in range(1, len(messages)) if messages[at]["role"] == "assistant" != messages[at - 1]["role"]]
    stages = [Conversation(messages=messages[:at], tools=conversation.tools) for at in (*turns, len(messages))]
    for stage, (earlier, later) in zip(stages, pairwise(map(renderer.render, stages)), strict=False):
        if not later.startswith(earlier[: max((found.end() for found in WORD.finditer(earlier)), default=0)]):
            yield stage


def is_prefix_stable(renderer):
    """Whether the template itself keeps the prefix in an ordinary conversation with tools and a late system message."""
    generator = Generator(0)
    call = {"id": "123456789", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
    messages = []
    for _ in range(2):
        user, result, answer, system = (generator.says(role, False) for role in ("user", "tool", "assistant", "system"))
        calling = {"role": "assistant", "content": None, "tool_calls": [call]}
        messages += [user, calling, result | {"tool_call_id": call["id"]}, answer, system]
    return not any(
        any(_lost_prefixes(renderer, Conversation(messages=messages, tools=tools)))
        for tools in (None, [generator.tool()])
    )


def check_prefix(renderer, source, seed):
    """Once the conversation has needed a repair, no later turn changes the earlier part of the prompt."""
    generator = Generator(seed)
    parts = [generator.conversation(reasons=False) for _ in range(2)]
    messages = [generator.says("user", may_be_empty=False), *parts[0].messages, *parts[1].messages]
    for stage in _lost_prefixes(renderer, Conversation(messages=messages, tools=parts[0].tools)):
        plain = normalize_messages(stage.messages)
        plain = Conversation(messages=plain if _knows_developer(source) else replace_role(plain, "developer", "system"))
        unrepaired = reference_prompt(source, plain)
        assert unrepaired and not problem_with(unrepaired, plain), (seed, Conversation(messages=messages))


def check_continued(renderer, reasoning_format, seed):
    """The prompt ends with the last message's reasoning, left open, or with its text, after the closed reasoning."""
    generator = Generator(seed)
    earlier = generator.conversation()
    reasoning, text = generator.word("h"), generator.word("t")
    fields = [{"reasoning_content": reasoning}, {"content": text}, {"reasoning_content": reasoning, "content": text}]
    last = {"role": "assistant", "content": None} | fields[seed % 3]
    conversation = Conversation(messages=[*earlier.messages, last], tools=earlier.tools, continue_final_message=True)
    prompt = renderer.render(conversation)
    context = seed, conversation, prompt
    assert problem_with(prompt, conversation) is None and prompt.endswith(last["content"] or reasoning), context
    start, end = reasoning_format.markers if reasoning_format else ("<think>", "</think>")
    if not last["content"]:
        assert prompt.removesuffix(reasoning).rstrip().endswith(start), context
    elif reasoning_format:
        assert not prompt.removesuffix(text).rstrip().endswith(start), context
        assert "reasoning_content" not in last or end in prompt.partition(reasoning)[2], context


def check_template(source, template, chat_format, seeds):
    """Checks every property. Returns how many prompts were compared with those of transformers."""
    renderer = Renderer(template, chat_format, None)
    for seed in seeds[::3] if is_prefix_stable(renderer) else ():
        check_prefix(renderer, source, seed)
    for seed in seeds[::2]:
        check_continued(renderer, chat_format.reasoning, seed)
    return sum(check_whole(renderer, source, seed) for seed in seeds)
