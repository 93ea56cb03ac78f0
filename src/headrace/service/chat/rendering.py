"""Renders a conversation so that all of it reaches the prompt, and none of its text becomes a control token."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from headrace.core.errors import InvalidRequestError
from headrace.service.chat import harmony
from headrace.service.protocol.call import Conversation
from headrace.text.chat.control_tokens import ControlTokens
from headrace.text.chat.jinja import TemplateTooSlowError
from headrace.text.chat.losses import Item, Outline
from headrace.text.chat.message import Message, plain_messages
from headrace.text.chat.mistral_text import render_with_text_at_calls
from headrace.text.chat.template import ChatTemplate
from headrace.text.chat.tool_turns import Repair, ToolTurns


class _Fit(NamedTuple):
    repairs: Repair
    lost_texts: frozenset[int]  # the messages whose text the template drops if nothing is repaired


class Renderer:
    """Safe on any thread."""

    def __init__(
        self, template: ChatTemplate, turns: ToolTurns, controls: ControlTokens | None, is_harmony: bool
    ) -> None:
        self._template = template
        self._turns = turns
        self._controls = controls
        self._is_harmony = is_harmony

    def render(self, conversation: Conversation) -> str:
        conversation = replace(conversation, messages=plain_messages(conversation.messages))
        controls = self._controls
        masked = _masked(conversation, controls) if controls else conversation
        fit, outline = self._lossless_fit(masked)
        if controls is None or masked == conversation:
            return self._render(conversation, fit)
        # A template may treat a masked character differently, so masking counts only where it stops a token.
        unmasked = self._try(conversation, fit)
        if unmasked is not None and outline is not None and controls.are_same_in(unmasked, outline):
            return unmasked
        safe = self._render(masked, fit)
        return unmasked if unmasked is not None and controls.are_same_in(unmasked, safe) else safe

    def _lossless_fit(self, conversation: Conversation) -> tuple[_Fit, str | None]:
        """Keeps each repair that brings something back, and also returns the prompt of the conversation's outline."""
        outline = Outline(conversation.messages, conversation.tools)
        tagged = replace(conversation, messages=outline.messages, tools=outline.tools)
        fit = _Fit(Repair(0), frozenset())
        if (prompt := self._try(tagged, fit)) is None:  # The template's refusal is reported with the real text.
            return fit, None
        lost = outline.missing_from(prompt)
        fit = fit._replace(lost_texts=frozenset(item.position for item in lost if item.kind == "text"))
        for repair in (*Repair, ~Repair(0)) if lost else ():
            candidate = fit._replace(repairs=fit.repairs | repair)
            repaired = self._try(tagged, candidate)
            if repaired is not None and len(still_lost := outline.missing_from(repaired)) < len(lost):
                fit, lost, prompt = candidate, still_lost, repaired
            if not lost:
                break
        if lost:
            raise _dropped(lost[0], conversation)
        return fit, prompt

    def _try(self, conversation: Conversation, fit: _Fit) -> str | None:
        try:
            return self._render(conversation, fit)
        except TemplateTooSlowError:
            raise
        except InvalidRequestError:
            return None

    def _render(self, conversation: Conversation, fit: _Fit) -> str:
        messages = conversation.messages
        if Repair.TEXT_BEFORE_CALLS in fit.repairs:
            messages = _text_before_calls(messages, fit.lost_texts)
        if self._is_harmony:
            messages = harmony.fit_messages(messages)
        messages = self._turns.fit(messages, conversation.tools, fit.repairs)
        render = partial(
            self._template.render,
            tools=conversation.tools,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            template_kwargs=conversation.template_kwargs,
            arguments_as_text=self._turns.arguments_as_text,
        )
        if Repair.TEXT_AT_MISTRAL_CALLS in fit.repairs:
            return render_with_text_at_calls(messages, render)
        return render(messages)


def _masked(conversation: Conversation, controls: ControlTokens) -> Conversation:
    with suppress(RecursionError):
        return replace(
            conversation,
            messages=list(map(controls.mask_message, conversation.messages)),
            tools=controls.mask(conversation.tools),
            template_kwargs=controls.mask(conversation.template_kwargs),
        )
    raise InvalidRequestError("A value in `messages`, `tools` or `chat_template_kwargs` nests too deeply.", "messages")


def _text_before_calls(messages: list[Message], chosen: frozenset[int]) -> list[Message]:
    """Each chosen message with calls becomes two: its text, and then its calls."""
    split: list[Message] = []
    for index, message in enumerate(messages):
        if index in chosen and "tool_calls" in message:
            split += ({"role": message["role"], "content": message["content"]}, message | {"content": ""})
        else:
            split.append(message)
    return split


def _dropped(item: Item, conversation: Conversation) -> InvalidRequestError:
    if item.kind == "tool":
        return InvalidRequestError(f"The chat template would drop tools[{item.position}].", "tools")
    role = conversation.messages[item.position]["role"][:80].encode(errors="replace").decode()
    problem = f"The chat template would drop the {item.kind} of messages[{item.position}], whose role is {role!r}."
    return InvalidRequestError(problem, "messages")
