"""The served model's chat behaviour: its template, its reasoning format and its tool call format."""

from msgspec.structs import replace

from headrace.config.model_args import ModelArgs
from headrace.core.multimodal import ImageInfo
from headrace.service.chat import harmony
from headrace.service.chat.answer_planner import AnswerPlanner
from headrace.service.chat.rendering import Renderer
from headrace.service.protocol.call import REASONING_SWITCHES, Conversation
from headrace.text.chat.control_tokens import ControlTokens
from headrace.text.chat.formats.builtin import HARMONY
from headrace.text.chat.formats.choice import choose_format
from headrace.text.chat.formats.description import ReasoningFormat
from headrace.text.chat.image_parts import BARE_TEMPLATE
from headrace.text.chat.template import ChatTemplate, load_chat_template
from headrace.text.chat.tool_turns import RESULT_OPEN
from headrace.text.tokenizer import Tokenizer


class ChatModel:
    """Renders and encodes conversations.

    At launch `choose_format` picks the chat format. For each prompt, `render` and `encode` give the token ids, and
    `planner` then says how the output is constrained and parsed.

    Every method is safe on any thread.
    """

    def __init__(
        self, args: ModelArgs, tokenizer_folder: str, tokenizer: Tokenizer, images: ImageInfo | None = None
    ) -> None:
        self._tokenizer = tokenizer
        if args.skip_tokenizer_init:
            self._template = ChatTemplate({}, {})
        else:
            bare = images is not None and images.bare_chat
            self._template = load_chat_template(tokenizer_folder, args.chat_template, images is not None, bare)
        self.template_source = source = self._template.source
        choice = choose_format(
            self._template, self._template.response_template, args.tool_call_parser, args.reasoning_parser
        )
        self.tool_call_parser, self.reasoning_parser = choice.tool_call_parser, choice.reasoning_parser
        self.format_summary = choice.summary
        self._harmony = any(form in HARMONY.calls for form in choice.format.calls)
        self._control_tokens = None
        # If a client's text spells a control token, such as `<|im_start|>`, it is masked so that it is tokenized as
        # plain text and cannot forge a chat turn. A model without a chat template is exempt, because it has no turns,
        # and its clients select its task by writing a special token in the text.
        if not args.allow_control_tokens_in_chat and source != BARE_TEMPLATE:
            image_tokens = map(tokenizer.token_text, (images.marker, images.placeholder) if images else ())
            reasoning_markers = (choice.format.reasoning or ReasoningFormat()).every_marker
            markers = (*choice.format.answer_markers(), *reasoning_markers, RESULT_OPEN, *image_tokens)
            self._control_tokens = ControlTokens(tokenizer, "\n".join((self._template.marker_text(), *markers)))
        self._renderer = Renderer(self._template, choice.format, self._control_tokens)
        self.planner = AnswerPlanner(choice, tokenizer, self._renderer.lists_tools)

    def render(self, conversation: Conversation) -> str:
        """Returns the prompt's text. Tokenize it only with `encode`, because it may contain masked control tokens."""
        think = conversation.wants_reasoning
        if self._harmony:
            conversation = harmony.fit(conversation, think)
        switches = {} if conversation.think is None else dict.fromkeys(REASONING_SWITCHES, conversation.think)
        conversation = replace(conversation, template_kwargs=switches | (conversation.template_kwargs or {}))
        prompt = self._renderer.render(conversation)
        return harmony.skip_reasoning(prompt) if self._harmony and not think else prompt

    def render_verbatim(self, messages: list[dict[str, str]], variables: dict[str, str]) -> str:
        """Like `render`, for a template that is not a chat's. It only masks the texts, and repairs nothing."""
        if self._control_tokens:
            messages, variables = self._control_tokens.mask(messages), self._control_tokens.mask(variables)
        return self._template.render(messages, template_kwargs=variables)

    def encode(self, prompt: str) -> list[int]:
        """Tokenizes the result of `render`. No BOS or other special token is added, as the template writes its own."""
        if self._control_tokens:
            return self._control_tokens.encode(prompt)
        return self._tokenizer.encode(prompt, add_special_tokens=False)
