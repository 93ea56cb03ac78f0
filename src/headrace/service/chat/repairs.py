"""Finds out which conversations a chat template cannot render whole, and rewrites them into ones that it can."""

import re
from collections.abc import Callable, Iterable, Iterator
from enum import Flag, auto
from functools import cached_property, partial
from typing import Final, NamedTuple

from msgspec.structs import replace

from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.call import Conversation
from headrace.text.chat import roles, tool_turns
from headrace.text.chat.conventions import (
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_CALLING,
    PROBE_QUESTION,
    PROBE_RESULT,
    PROBE_TOOLS,
)
from headrace.text.chat.dropped_content import Outline
from headrace.text.chat.formats.builtin import HERMES
from headrace.text.chat.formats.description import ChatFormat
from headrace.text.chat.jinja import TemplateTooSlowError, render_budget
from headrace.text.chat.message import Message
from headrace.text.chat.template import ChatTemplate
from headrace.text.chat.text_at_calls import TextAtCalls
from headrace.text.chat.tool_definitions import (
    KEYWORD_NAMES,
    TOOL_REWRITES,
    Tool,
    ToolRewrite,
    describe_tools,
    with_disguised_names,
)


class Repair(Flag):
    """The ways to rewrite a conversation, in the order in which they are applied."""

    LAST_CALLS_AS_TEXT = auto()  # Write the calls of the last message into its text.
    RESULTS_AS_TEXT = auto()  # Turn tool results into user text.
    DEVELOPER_AS_SYSTEM = auto()
    NO_LATE_SYSTEM = auto()  # Merge each system message but the first into its neighbour.
    SYSTEM_AS_USER = auto()
    STRAYS_AS_TEXT = auto()  # Turn the results that answer no call into user text.
    MISSING_RESULTS = auto()  # Give each call a result, so that no later result is taken for it.
    NAMED_RESULTS = auto()  # Give each result the name of its call.
    CALLS_AS_TEXT = auto()  # Write earlier calls into the text of their messages.
    TOOLS_AS_TEXT = auto()  # Describe the tools in the first message.
    MERGE_USERS = auto()
    MERGE_ASSISTANTS = auto()
    USER_FIRST = auto()
    ONE_CALL_EACH = auto()
    TEXT_BEFORE_CALLS = auto()  # Give the text beside a call a message of its own.
    ANSWER_BEFORE_USER = auto()  # Hide from the template that a user speaks right after a call or a result.
    PLAIN_IDS = auto()
    NO_EMPTY_TEXT = auto()  # Hide from the template that a message is empty.
    DISGUISED_NAMES = auto()  # Hide from the template that a parameter is named like a keyword of JSON Schema.
    TEXT_AT_CALLS = auto()  # Insert the text beside a call into the rendered prompt.


class RepairPlan(NamedTuple):
    repairs: Repair
    tool_rewrites: tuple[ToolRewrite, ...] = ()  # one for each tool, or none at all


_ALL_AS_TEXT: Final = Repair.CALLS_AS_TEXT | Repair.RESULTS_AS_TEXT
# For a conversation that fails in a way that no probe foresaw, these leave only the text of a user and an assistant who
# take turns, which every chat template renders. The first still trusts the template with the system message and tools.
_LAST_RESORT: Final = ~(Repair.TEXT_AT_CALLS | Repair.DISGUISED_NAMES)
_PLAIN_DIALOGUE: Final = _LAST_RESORT & ~(Repair.SYSTEM_AS_USER | Repair.TOOLS_AS_TEXT)


def _calling(*ids: str, **fields: str) -> Message:
    return PROBE_CALLING | fields | {"tool_calls": [PROBE_CALL | {"id": each} for each in ids]}


def _result(call_id: str) -> Message:
    return PROBE_RESULT | {"tool_call_id": call_id}


_USER, _ANSWER = PROBE_QUESTION, PROBE_ANSWER
_SYSTEM, _DEVELOPER = _USER | {"role": "system"}, _USER | {"role": "developer"}
_CALL, _RESULT, _STRAY = _calling("call_a"), _result("call_a"), _result("call_z")
_TEXT_REPAIRS: Final = (Repair.TEXT_AT_CALLS, Repair.TEXT_BEFORE_CALLS)
# Each row has a conversation, and the repairs to try in turn if the template does not render it whole. A row may rely
# on the repairs that the rows before it chose.
_PROBES: Final[list[tuple[list[Message], tuple[Repair, ...]]]] = [
    ([_USER, _USER], (Repair.MERGE_USERS,)),
    ([_USER, _ANSWER, _ANSWER, _USER], (Repair.MERGE_ASSISTANTS,)),
    ([_USER | {"content": ""}, _ANSWER | {"content": ""}, _USER], (Repair.NO_EMPTY_TEXT,)),
    ([_ANSWER, _USER], (Repair.USER_FIRST,)),
    ([_SYSTEM, _USER], (Repair.SYSTEM_AS_USER,)),
    ([_SYSTEM], (Repair.USER_FIRST,)),
    ([_DEVELOPER, _USER], (Repair.DEVELOPER_AS_SYSTEM,)),
    ([_SYSTEM, _SYSTEM, _USER, _ANSWER, _SYSTEM, _USER, _SYSTEM], (Repair.NO_LATE_SYSTEM,)),
    ([_SYSTEM, _DEVELOPER, _USER, _ANSWER, _DEVELOPER, _USER], (Repair.DEVELOPER_AS_SYSTEM, Repair.NO_LATE_SYSTEM)),
    ([_USER, _CALL, _RESULT], (Repair.PLAIN_IDS, Repair.NAMED_RESULTS, Repair.RESULTS_AS_TEXT, _ALL_AS_TEXT)),
    ([_SYSTEM, _USER, _CALL, _RESULT], (Repair.SYSTEM_AS_USER,)),
    ([_USER, _CALL], (Repair.LAST_CALLS_AS_TEXT,)),
    ([_CALL, _RESULT], (Repair.USER_FIRST,)),
    ([_USER, _calling("call_a", "call_b"), _result("call_b"), _RESULT], (Repair.ONE_CALL_EACH,)),
    ([_USER, _calling("call_a", "call_a"), _RESULT, _RESULT], (Repair.ONE_CALL_EACH,)),
    ([_USER, _CALL, _RESULT, _USER], (Repair.ANSWER_BEFORE_USER,)),
    ([_USER, *[_calling("call_a", content="a"), _RESULT] * 2, _ANSWER, _USER], _TEXT_REPAIRS),
    ([_USER, _calling("call_a", content="a", reasoning_content="a"), _RESULT], _TEXT_REPAIRS),
    ([_USER, _CALL, _RESULT, _STRAY, _ANSWER, _STRAY, _ANSWER], (Repair.STRAYS_AS_TEXT,)),
    ([_STRAY, _USER, _STRAY], (Repair.STRAYS_AS_TEXT,)),
]


class Repairer:
    """Says which repairs to try for a conversation, and renders it with them.

    No repair is tied to a model. The repairer renders small probe conversations once, each with one unusual feature,
    and remembers the repairs without which the template failed, or dropped or moved something. Most repairs change only
    the messages with that feature, whatever follows them, so the prompt of one turn stays a prefix of the next.

    One instance serves the conversations that have tools and another those that have none, because a checkpoint may
    have a template for each.
    """

    def __init__(self, template: ChatTemplate, chat_format: ChatFormat, with_tools: bool) -> None:
        self._template = template
        self._chat_format = chat_format
        self._probe_tools = PROBE_TOOLS if with_tools else None
        self.lists_tools = with_tools and "probe_description" in self._probe([_USER])
        exchange = self._probe([_USER, PROBE_CALLING, PROBE_RESULT | {"name": "probe_name"}])
        writes_calls = "probe_argument" in exchange
        # A call that heads a message of its own, as in harmony, cannot be written into another message's text.
        is_writable = chat_format.calls and not (chat_format.message_start and writes_calls)
        self._call_form = (chat_format if is_writable else HERMES).calls[0]
        # These repairs apply even if the template would render a conversation's outline whole, because it would write
        # a role or a form of call that the model does not know, or make a mistake that an outline cannot show.
        self._always = Repair(0)
        if self.lists_tools and self._skips_keyword_names():
            self._always |= Repair.DISGUISED_NAMES
        if "probe_answer" in self._probe([_USER, PROBE_CALLING | _ANSWER, PROBE_RESULT]).partition("probe_result")[2]:
            self._always |= Repair.TEXT_AT_CALLS
        if writes_calls and self._queues_calls():
            self._always |= Repair.MISSING_RESULTS
        if not re.search(r"""["']developer["']""", template.source):
            self._always |= Repair.DEVELOPER_AS_SYSTEM
        if self._probe([_USER]) and not self._probe([_SYSTEM, _USER]):
            self._always |= Repair.DEVELOPER_AS_SYSTEM | Repair.SYSTEM_AS_USER
        if with_tools and not self.lists_tools:
            self._always |= Repair.TOOLS_AS_TEXT
            # Earlier calls must have the form that the description of the tools teaches.
            opening = self.calls_as_text(PROBE_CALLING)["content"].partition("probe_name")[0]
            writes_calls &= "".join(opening.split()) in "".join(exchange.split())
        if not writes_calls:
            # Granite 3's and some of LFM2's templates expect calls as text, but mark results in a way of their own.
            as_user = self._probe([_USER, PROBE_CALLING, PROBE_RESULT | {"role": "user"}])
            marks_results = "probe_result" in exchange and exchange != as_user
            knows_tools = "probe_description" in template.probe([_USER])
            self._always |= Repair.CALLS_AS_TEXT if marks_results and knows_tools else _ALL_AS_TEXT

    def plans(self, conversation: Conversation) -> Iterator[RepairPlan]:
        """Yields the plans to try for a conversation, the least invasive first."""
        yield RepairPlan(self._always)
        rewrites = self._tool_rewrites(conversation)
        if rewrites:
            yield RepairPlan(self._always, rewrites)
        if self._needed != self._always:
            yield RepairPlan(self._needed, rewrites)
        yield RepairPlan(self._always | _PLAIN_DIALOGUE, rewrites)
        yield RepairPlan(_LAST_RESORT)

    def render_outline(self, conversation: Conversation, plan: RepairPlan) -> str:
        """Renders the conversation's `Outline`, and raises an error if the template would drop or move a part."""
        outline = Outline(conversation.messages, conversation.tools)
        prompt = self.render(replace(conversation, messages=outline.messages, tools=outline.tools), plan)
        outline.check(prompt)
        return prompt

    def render(self, conversation: Conversation, plan: RepairPlan) -> str:
        repairs, tools = plan.repairs, conversation.tools
        if tools and plan.tool_rewrites:
            tools = [rewrite(tool) for rewrite, tool in zip(plan.tool_rewrites, tools, strict=True)]
        if Repair.DISGUISED_NAMES in repairs:
            tools = with_disguised_names(tools)
        messages = self._rewrite(conversation, repairs)
        render = partial(
            self._template.render,
            tools=None if repairs == _LAST_RESORT else tools,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            template_kwargs=conversation.template_kwargs,
        )
        prompt = self._text_at_calls.render(messages, render) if Repair.TEXT_AT_CALLS in repairs else render(messages)
        if Repair.ANSWER_BEFORE_USER in repairs:
            prompt = prompt.replace(self._filler_turn, "").replace(roles.FILLER, "")
        return prompt.replace(roles.BLANK, "") if repairs & (Repair.NO_EMPTY_TEXT | Repair.DISGUISED_NAMES) else prompt

    def calls_as_text(self, message: Message) -> Message:
        return tool_turns.calls_as_text(message, self._call_form)

    def _rewrite(self, conversation: Conversation, repairs: Repair) -> list[Message]:
        messages = conversation.messages
        # The prompt of a continued message ends after its text, so its calls must be in that text.
        if Repair.LAST_CALLS_AS_TEXT in repairs or conversation.continue_final_message:
            messages = [*messages[:-1], self.calls_as_text(messages[-1])]
        if Repair.RESULTS_AS_TEXT in repairs:
            messages = tool_turns.results_as_text(messages)
        if Repair.DEVELOPER_AS_SYSTEM in repairs:
            messages = roles.replace_role(messages, "developer", "system")
        if Repair.NO_LATE_SYSTEM in repairs:
            messages = roles.without_late_system(messages)
        if Repair.SYSTEM_AS_USER in repairs:
            messages = roles.replace_role(messages, "system", "user")
        if Repair.STRAYS_AS_TEXT in repairs:
            messages = tool_turns.strays_as_text(messages)
        if Repair.MISSING_RESULTS in repairs and Repair.RESULTS_AS_TEXT not in repairs:
            messages = tool_turns.with_missing_results(messages)
        if Repair.NAMED_RESULTS in repairs:
            messages = tool_turns.with_named_results(messages)
        if Repair.CALLS_AS_TEXT in repairs:
            messages = list(map(self.calls_as_text, messages))
        if Repair.TOOLS_AS_TEXT in repairs and conversation.tools:
            messages = describe_tools(messages, conversation.tools, self._call_form, Repair.RESULTS_AS_TEXT in repairs)
        if Repair.MERGE_USERS in repairs:
            messages = roles.merge_adjacent(messages, "user")
        if Repair.MERGE_ASSISTANTS in repairs:
            messages = roles.merge_adjacent(messages, "assistant")
        if Repair.USER_FIRST in repairs:
            messages = roles.with_user_first(messages)
        if Repair.ONE_CALL_EACH in repairs:
            messages = tool_turns.one_call_each(messages)
        if Repair.TEXT_BEFORE_CALLS in repairs:
            messages = tool_turns.text_before_calls(messages)
        if Repair.ANSWER_BEFORE_USER in repairs:
            messages = roles.with_answer_before_user(messages)
        if Repair.PLAIN_IDS in repairs:
            messages = list(map(tool_turns.with_plain_ids, messages))
        return roles.with_blanks(messages) if Repair.NO_EMPTY_TEXT in repairs else messages

    @cached_property
    def _needed(self) -> Repair:
        """The repairs that the probes show the template to need."""
        needed = self._always
        for messages, alternatives in _PROBES:
            probe = Conversation(messages=messages, tools=self._probe_tools)
            candidates = (needed, *(needed | each for each in alternatives))
            whole = (each for each in candidates if _succeeds(self.render_outline, probe, RepairPlan(each)))
            needed = next(whole, needed)
        return needed

    @cached_property
    def _text_at_calls(self) -> TextAtCalls:
        return TextAtCalls(self._probe, self._chat_format)

    @cached_property
    def _filler_turn(self) -> str:
        """The whole turn that the template writes for a `FILLER` message, with its header and its end marker."""
        before = self._probe([_USER], add_generation_prompt=False)
        after = self._probe([_USER, _ANSWER | {"content": roles.FILLER}], add_generation_prompt=False)
        return after.removeprefix(before) if roles.FILLER in after else roles.FILLER

    def _skips_keyword_names(self) -> bool:
        def shown(names: Iterable[str]) -> int:
            properties = {name: {"type": "string", "description": "probe_parameter"} for name in names}
            function = PROBE_TOOLS[0]["function"] | {"parameters": {"type": "object", "properties": properties}}
            return self._template.probe([_USER], [PROBE_TOOLS[0] | {"function": function}]).count("probe_parameter")

        return shown(KEYWORD_NAMES) < shown(name + roles.BLANK for name in KEYWORD_NAMES)

    def _queues_calls(self) -> bool:
        """Returns whether the template labels a result with an earlier turn's unanswered call, as Kimi K2's does."""
        unanswered = [_USER, _calling("call_z"), _USER]
        later = PROBE_CALLING | {"tool_calls": [PROBE_CALL | {"function": {"name": "other", "arguments": {}}}]}
        before, after = self._probe(unanswered), self._probe([*unanswered, later, PROBE_RESULT])
        return 0 < before.count("probe_name") < after.count("probe_name")

    def _tool_rewrites(self, conversation: Conversation) -> tuple[ToolRewrite, ...]:
        """Returns the rewrite that each tool needs, or nothing if the template takes all the tools as they are."""

        def takes(tools: list[Tool]) -> bool:
            # The outline shows what the template drops, but hides that a description is missing.
            probe, plan = Conversation(messages=[_USER], tools=tools), RepairPlan(self._always)
            return _succeeds(self.render_outline, probe, plan) and _succeeds(self.render, probe, plan)

        *milder, last = TOOL_REWRITES
        with render_budget():
            if not conversation.tools or takes(conversation.tools):
                return ()
            return tuple(next((each for each in milder if takes([each(tool)])), last) for tool in conversation.tools)

    def _probe(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        return self._template.probe(messages, self._probe_tools, add_generation_prompt=add_generation_prompt)


def _succeeds(render: Callable[[Conversation, RepairPlan], str], conversation: Conversation, plan: RepairPlan) -> bool:
    try:
        render(conversation, plan)
    except TemplateTooSlowError:
        raise
    except InvalidRequestError:
        return False
    return True
