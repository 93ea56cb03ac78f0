"""Renders a conversation so that all of it reaches the prompt, and none of its text becomes a control token."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from headrace.core.errors import Field, InvalidRequestError
from headrace.service.chat import harmony
from headrace.service.protocol.call import Conversation
from headrace.text.chat.control_tokens import ControlTokens
from headrace.text.chat.dropped_content import TaggedConversation, TaggedItem
from headrace.text.chat.jinja import TemplateTooSlowError
from headrace.text.chat.message import Message, normalize_messages
from headrace.text.chat.template import ChatTemplate
from headrace.text.chat.text_at_calls import render_with_text_at_calls
from headrace.text.chat.tool_turns import TemplateRepair, ToolMessageAdapter


class _RepairPlan(NamedTuple):
    repairs: TemplateRepair
    lost_texts: frozenset[int]  # indices of the messages whose text the template drops without repairs


class Renderer:
    """Applies the chat template, and repairs or refuses a conversation of which the template would drop a part.

    Many templates silently leave out content that they do not expect. To detect that, the renderer first renders an
    outline, which is the conversation with a unique tag in place of each piece of content. A tag that is missing from
    the result shows what was dropped. The renderer then tries each `TemplateRepair`, and keeps the repairs that bring
    tags back.

    If the client's text spells a control token, such as `<|im_start|>`, that text is masked so that it is tokenized as
    plain text. The renderer is safe on any thread.
    """

    def __init__(
        self, template: ChatTemplate, turns: ToolMessageAdapter, control_tokens: ControlTokens | None, is_harmony: bool
    ) -> None:
        self._template = template
        self._tool_messages = turns
        self._control_tokens = control_tokens
        self._is_harmony = is_harmony

    def render(self, conversation: Conversation) -> str:
        conversation = replace(conversation, messages=normalize_messages(conversation.messages))
        control_tokens = self._control_tokens
        masked = _masked(conversation, control_tokens) if control_tokens else conversation
        plan, outline = self._plan_repairs(masked)
        if control_tokens is None or masked == conversation:
            return self._render(conversation, plan)
        # Masking changes characters, which can change what the template does with the text. The unmasked prompt is
        # therefore preferred, provided that the client's text added no control token to it. That holds if it has the
        # same control tokens as the outline, or as the masked prompt.
        unmasked_prompt = self._try_render(conversation, plan)
        if (
            unmasked_prompt is not None
            and outline is not None
            and control_tokens.have_same_control_tokens(unmasked_prompt, outline)
        ):
            return unmasked_prompt
        masked_prompt = self._render(masked, plan)
        return (
            unmasked_prompt
            if unmasked_prompt is not None and control_tokens.have_same_control_tokens(unmasked_prompt, masked_prompt)
            else masked_prompt
        )

    def _plan_repairs(self, conversation: Conversation) -> tuple[_RepairPlan, str | None]:
        """Returns the repairs that make the template render everything, and the rendered outline."""
        outline = TaggedConversation(conversation.messages, conversation.tools)
        tagged = replace(conversation, messages=outline.messages, tools=outline.tools)
        plan = _RepairPlan(TemplateRepair(0), frozenset())
        prompt = self._try_render(tagged, plan)
        # The template raised an error. `render` goes on to render the real text, and reports the error from that
        # attempt.
        if prompt is None:
            return plan, None
        lost = outline.missing_from(prompt)
        plan = plan._replace(lost_texts=frozenset(item.position for item in lost if item.kind == "text"))
        # Try each repair in turn, and finally all of them together.
        for repair in (*TemplateRepair, ~TemplateRepair(0)) if lost else ():
            candidate = plan._replace(repairs=plan.repairs | repair)
            repaired = self._try_render(tagged, candidate)
            if repaired is not None and len(still_lost := outline.missing_from(repaired)) < len(lost):
                plan, lost, prompt = candidate, still_lost, repaired
            if not lost:
                break
        if lost:
            raise _dropped_error(lost[0], conversation)
        return plan, prompt

    def _try_render(self, conversation: Conversation, plan: _RepairPlan) -> str | None:
        try:
            return self._render(conversation, plan)
        except TemplateTooSlowError:
            raise
        except InvalidRequestError:
            return None

    def _render(self, conversation: Conversation, plan: _RepairPlan) -> str:
        messages = conversation.messages
        if TemplateRepair.TEXT_BEFORE_CALLS in plan.repairs:
            messages = _text_before_calls(messages, plan.lost_texts)
        if self._is_harmony:
            messages = harmony.fit_messages(messages)
        messages = self._tool_messages.fit(messages, conversation.tools, plan.repairs)
        render = partial(
            self._template.render,
            tools=conversation.tools,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            template_kwargs=conversation.template_kwargs,
            arguments_as_text=self._tool_messages.arguments_as_text,
        )
        if TemplateRepair.TEXT_AT_CALLS in plan.repairs or self._tool_messages.misplaces_text:
            return render_with_text_at_calls(messages, render)
        return render(messages)


def _masked(conversation: Conversation, control_tokens: ControlTokens) -> Conversation:
    with suppress(RecursionError):
        return replace(
            conversation,
            messages=list(map(control_tokens.mask_message, conversation.messages)),
            tools=control_tokens.mask(conversation.tools),
            template_kwargs=control_tokens.mask(conversation.template_kwargs),
        )
    fields = Field("messages"), ", ", Field("tools"), " or ", Field("chat_template_kwargs")
    raise InvalidRequestError(("A value in ", *fields, " nests too deeply."))


def _text_before_calls(messages: list[Message], chosen: frozenset[int]) -> list[Message]:
    """Splits each chosen message that has tool calls in two: its text, and then its calls."""
    split: list[Message] = []
    for index, message in enumerate(messages):
        if index in chosen and "tool_calls" in message:
            split += ({"role": message["role"], "content": message["content"]}, message | {"content": ""})
        else:
            split.append(message)
    return split


def _dropped_error(item: TaggedItem, conversation: Conversation) -> InvalidRequestError:
    if item.kind == "tool":
        return InvalidRequestError(f"The chat template would drop tools[{item.position}].", "tools")
    role = conversation.messages[item.position]["role"][:80].encode(errors="replace").decode()
    problem = f"The chat template would drop the {item.kind} of messages[{item.position}], whose role is {role!r}."
    return InvalidRequestError(problem, "messages")
