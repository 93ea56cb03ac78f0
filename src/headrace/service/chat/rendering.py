"""Renders a conversation so that all of it reaches the prompt, and none of its text becomes a control token."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from headrace.core.errors import Field, InvalidRequestError
from headrace.service.chat.continuation import ReasoningWriter, is_only_reasoning
from headrace.service.chat.repairs import Repairer
from headrace.service.protocol.call import Conversation
from headrace.text.chat.control_tokens import ControlTokens
from headrace.text.chat.conventions import REASONING_ON
from headrace.text.chat.dropped_content import DroppedContentError
from headrace.text.chat.formats.description import ChatFormat
from headrace.text.chat.jinja import TemplateTooSlowError
from headrace.text.chat.message import normalize_messages
from headrace.text.chat.template import ChatTemplate
from headrace.text.chat.tool_turns import calls_in_result_order


class Renderer:
    """Applies the chat template, and repairs a conversation that the template would reject or not render whole.

    Many templates silently leave out content that they do not expect. To detect that, the renderer first renders an
    outline, which is the conversation with a unique tag in place of each piece of content. If the template fails, or a
    tag is missing or out of order, the renderer tries the `Repairer`'s next plan. The first plan leaves the
    conversation as it is.

    If the client's text spells a control token, such as `<|im_start|>`, that text is masked so that it is tokenized as
    plain text. The renderer is safe on any thread.
    """

    def __init__(self, template: ChatTemplate, chat_format: ChatFormat, control_tokens: ControlTokens | None) -> None:
        self._with_tools = Repairer(template, chat_format, with_tools=True)
        self._without_tools = Repairer(template, chat_format, with_tools=False)
        self._reasoning = ReasoningWriter(template, chat_format)
        self._reasons = chat_format.reasoning is not None
        self._control_tokens = control_tokens
        self.lists_tools = self._with_tools.lists_tools

    def render(self, conversation: Conversation) -> str:
        if not conversation.messages:
            raise InvalidRequestError("messages must hold at least one message.", "messages")
        with suppress(RecursionError):
            messages = calls_in_result_order(normalize_messages(conversation.messages))
            if conversation.continue_final_message and messages[-1]["role"] == "assistant":
                return self._render_continued(replace(conversation, messages=messages))
            return self._render_whole(replace(conversation, messages=messages))
        fields = Field("messages"), ", ", Field("tools"), " or ", Field("chat_template_kwargs")
        raise InvalidRequestError(("A value in ", *fields, " nests too deeply."))

    def _render_continued(self, conversation: Conversation) -> str:
        *earlier, last = conversation.messages
        asking = replace(
            conversation,
            messages=earlier or [{"role": "user", "content": ""}],
            add_generation_prompt=True,
            continue_final_message=False,
        )
        masked = _masked(replace(conversation, messages=[last], tools=None), self._control_tokens).messages[0]
        calls_as_text = self._repairer(conversation).calls_as_text
        reasoning_on = replace(asking, template_kwargs=(conversation.template_kwargs or {}) | REASONING_ON)
        if is_only_reasoning(last):
            return self._reasoning.open(self._render_whole(reasoning_on)) + str(masked["reasoning_content"])
        if self._reasons and self._reasoning.is_inline(last):
            prompt = self._render_whole(asking if self._reasoning.is_closed(last["content"]) else reasoning_on)
            return self._reasoning.write_inline(prompt, last["content"], calls_as_text(masked)["content"])
        prompt = self._render_whole(conversation)
        unmasked = self._control_tokens.unmask(prompt) if self._control_tokens else prompt
        if self._reasons and self._reasoning.is_misrendered(unmasked, calls_as_text(last)):
            return self._reasoning.write(self._render_whole(asking), calls_as_text(masked), prompt)
        return prompt

    def _repairer(self, conversation: Conversation) -> Repairer:
        return self._with_tools if conversation.tools else self._without_tools

    def _render_whole(self, conversation: Conversation) -> str:
        masked, repairer = _masked(conversation, self._control_tokens), self._repairer(conversation)
        errors: list[InvalidRequestError] = []
        for plan in repairer.plans(masked):
            try:
                outline = repairer.render_outline(masked, plan)
                return self._render_safely(partial(repairer.render, plan=plan), conversation, masked, outline)
            except TemplateTooSlowError:
                raise
            except InvalidRequestError as error:
                errors.append(error)
        if any(isinstance(error, DroppedContentError) for error in errors):
            raise errors[-1]
        # The template may have refused only the tags, because it expects text of a certain form.
        with suppress(InvalidRequestError):
            plan = next(repairer.plans(masked))
            return self._render_safely(partial(repairer.render, plan=plan), conversation, masked, outline=None)
        raise errors[-1]

    def _render_safely(
        self,
        render: Callable[[Conversation], str],
        conversation: Conversation,
        masked: Conversation,
        outline: str | None,
    ) -> str:
        """Renders the conversation, or its masked copy if its own text would add a control token to the prompt.

        Masking changes characters, which can change what the template does with the text. The unmasked prompt is
        therefore preferred. It is safe if it has the same control tokens as the outline, or as the masked prompt.
        """
        if self._control_tokens is None or masked == conversation:
            return render(conversation)
        try:
            unmasked_prompt = render(conversation)
        except TemplateTooSlowError:
            raise
        except InvalidRequestError:
            return render(masked)
        if outline is not None and self._control_tokens.have_same_control_tokens(unmasked_prompt, outline):
            return unmasked_prompt
        masked_prompt = render(masked)
        is_safe = self._control_tokens.have_same_control_tokens(unmasked_prompt, masked_prompt)
        return unmasked_prompt if is_safe else masked_prompt


def _masked(conversation: Conversation, control_tokens: ControlTokens | None) -> Conversation:
    if control_tokens is None:
        return conversation
    return replace(
        conversation,
        messages=list(map(control_tokens.mask_message, conversation.messages)),
        tools=control_tokens.mask(conversation.tools),
        template_kwargs=control_tokens.mask(conversation.template_kwargs),
    )
