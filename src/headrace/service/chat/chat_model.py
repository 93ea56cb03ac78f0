"""The served model's chat behaviour: its template, its reasoning format and its tool call format."""

from typing import Any, Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.config.model_args import ModelArgs
from headrace.core.constraint import Grammar, Thinking
from headrace.core.errors import Field, InvalidRequestError
from headrace.core.multimodal import ImageInfo
from headrace.service.chat import harmony
from headrace.service.chat.continuation import continued_text
from headrace.service.chat.rendering import Renderer
from headrace.service.chat.tools import answer_grammar, callable_functions
from headrace.service.protocol.call import Conversation, Prompt
from headrace.service.protocol.sampling import Sampling
from headrace.text.chat.control_tokens import ControlTokens
from headrace.text.chat.formats.builtin import HARMONY
from headrace.text.chat.formats.choice import choose_format
from headrace.text.chat.formats.description import ChatFormat, ReasoningFormat
from headrace.text.chat.image_parts import BARE_TEMPLATE
from headrace.text.chat.parsers.answer import create_parser
from headrace.text.chat.parsers.calls import Functions
from headrace.text.chat.parsers.incremental import IncrementalParser
from headrace.text.chat.template import ChatTemplate, load_chat_template
from headrace.text.chat.tool_turns import RESULT_OPEN
from headrace.text.served import require_tokenizer
from headrace.text.tokenizer import Tokenizer

_REASONING_SWITCHES: Final = ("enable_thinking", "thinking")  # the template variables that turn reasoning on or off
# How many tokens at the end of a prompt are decoded to look for a reasoning marker. This is enough for a marker and the
# line breaks after it.
_TAIL_TOKENS: Final = 16


class AnswerPlan(Struct, frozen=True, kw_only=True):
    """How the outputs for one prompt are constrained and parsed.

    A `Thinking` value describes the reasoning section that may open an output: its start and end markers, and whether
    the output begins inside it.
    """

    grammar: Grammar | None = None
    thinking: Thinking | None = None  # the reasoning section that the output is expected to open with
    separate_reasoning: bool = False  # whether the reasoning is returned apart from the answer's text
    # The reasoning section to look for when reasoning stays in the answer's text. It is set even if no reasoning is
    # expected, so that a tool call inside the reasoning is never parsed as a real one.
    inline_reasoning: Thinking | None = None
    chat_format: ChatFormat | None = None  # None if the output is not parsed
    functions: Functions = {}
    shown_tokens: frozenset[int] = frozenset()  # the special tokens that stay in the text, for the parser to see
    in_text: bool = False  # whether the output continues the text of an answer

    @property
    def splits_off_reasoning(self) -> bool:
        """Whether `parser` may return reasoning pieces."""
        if self.chat_format is None:
            return False
        # In a series of messages, reasoning always has a header, so it can be separated even if it was not expected.
        return self.separate_reasoning and bool(self.thinking or self.chat_format.message_start)

    def parser(self) -> IncrementalParser | None:
        if (chat_format := self.chat_format) is None:
            return None
        separate = self.splits_off_reasoning
        if not (separate or self.functions or _has_text_markers(chat_format)):
            return None
        return create_parser(
            chat_format,
            self.thinking if separate else self.inline_reasoning,
            self.functions,
            separate_reasoning=separate,
            in_text=self.in_text,
            constrained=self.grammar is not None and self.grammar.kind == "tools",
        )


class ChatModel:
    """Renders and encodes conversations, and plans how their answers are parsed.

    At launch `choose_format` picks the chat format. For each prompt, `render` and `encode` give the token ids. `plan`
    then works out whether the output starts inside reasoning, which grammar constrains it and which parser reads it.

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
        self._format, self._tools_refusal = choice.format, choice.tools_refusal
        self._takes_forced_calls = choice.takes_forced_calls
        self._harmony = any(form in HARMONY.calls for form in self._format.calls)
        # `--reasoning-parser none` stops reasoning from being separated from the answer. The model's markers are still
        # kept in `_reasoning_format`, because they are needed to ignore tool calls inside reasoning.
        self._reasoning_format = self._format.reasoning or ReasoningFormat()
        self._may_reason = self._format.reasoning is not None
        # The same format, or None if there is no reasoning parser. A series of messages is always parsed.
        is_parsed = self.reasoning_parser or self._format.message_start
        self._parsed_reasoning_format = self._format.reasoning if is_parsed else None
        tool_markers = self._format.answer_markers()
        self._tool_tokens = self._special_tokens(*tool_markers)
        self._reasoning_tokens = self._special_tokens(*self._reasoning_format.every_marker)
        self._control_tokens = None
        # If a client's text spells a control token, such as `<|im_start|>`, it is masked so that it is tokenized as
        # plain text and cannot forge a chat turn. A model without a chat template is exempt, because it has no turns,
        # and its clients select its task by writing a special token in the text.
        if not args.allow_control_tokens_in_chat and source != BARE_TEMPLATE:
            image_tokens = map(tokenizer.token_text, (images.marker, images.placeholder) if images else ())
            markers = (*tool_markers, *self._reasoning_format.every_marker, RESULT_OPEN, *image_tokens)
            self._control_tokens = ControlTokens(tokenizer, "\n".join((self._template.marker_text(), *markers)))
        self._renderer = Renderer(self._template, self._format, self._control_tokens)

    def render(self, conversation: Conversation) -> str:
        """Returns the prompt's text. Tokenize it only with `encode`, because it may contain masked control tokens."""
        think = _wants_reasoning(conversation.think, conversation.template_kwargs or {})
        if self._harmony:
            conversation = harmony.fit(conversation, think)
        switches = {} if conversation.think is None else dict.fromkeys(_REASONING_SWITCHES, conversation.think)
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

    def plan(self, prompt: Prompt, sampling: Sampling, ids: list[int]) -> AnswerPlan:
        """Returns how the outputs for a prompt are constrained and parsed. `ids` are the prompt's token ids."""
        expected_reasoning, source = self._expected_reasoning(prompt, sampling.thinking_budget, ids), prompt.source
        if not isinstance(source, Conversation):
            return AnswerPlan(
                grammar=_after_reasoning(sampling.grammar, expected_reasoning), thinking=expected_reasoning
            )
        functions, tool_use = callable_functions(source), source.tool_use
        if functions and self._tools_refusal and not (tool_use.required and self._takes_forced_calls):
            raise InvalidRequestError(self._tools_refusal, "tools")
        parameters_by_name = {function.name: function.parameters for function in functions}
        chat_format, tail = self._format, self._tail(ids)
        possible_reasoning = expected_reasoning or self._possible_reasoning(source, ids)
        has_text_header = bool(chat_format.message_start) and tail.endswith(chat_format.text_starts)
        in_text = (source.continue_final_message or has_text_header) and not possible_reasoning.begun
        if chat_format.message_start:
            expected_reasoning = None if in_text else expected_reasoning
            # Some templates leave it to the model to start its first message.
            if not possible_reasoning.begun and not tail.rstrip().endswith(chat_format.message_start):
                possible_reasoning = replace(
                    possible_reasoning, start=chat_format.message_start + possible_reasoning.start
                )
                expected_reasoning = expected_reasoning and possible_reasoning
        # If the chat template does not list tools, the model was not trained on them. Forced to call a tool, it would
        # repeat tool calls forever, so it is allowed only one.
        if tool_use.required and not self._renderer.lists_tools:
            tool_use = replace(tool_use, parallel=False)
        has_budget = expected_reasoning is not None and expected_reasoning.budget is not None
        grammar = answer_grammar(
            chat_format, functions, tool_use, sampling.grammar, in_text=in_text, has_budget=has_budget
        )
        shown = [
            *(self._tool_tokens if functions or _has_text_markers(chat_format) else ()),
            *(self._reasoning_tokens if expected_reasoning or functions or chat_format.message_start else ()),
        ]
        # A grammar for optional tool calls takes effect when the model begins a tool call. That must not happen inside
        # reasoning, even reasoning that was not expected.
        grammar_skips_reasoning = self._may_reason and not tool_use.required and sampling.grammar is None
        return AnswerPlan(
            grammar=_after_reasoning(grammar, possible_reasoning if grammar_skips_reasoning else expected_reasoning),
            thinking=expected_reasoning,
            separate_reasoning=source.separate_reasoning and self.reasoning_parser is not None,
            inline_reasoning=possible_reasoning,
            chat_format=chat_format,
            functions=parameters_by_name,
            shown_tokens=frozenset(shown),
            in_text=in_text,
        )

    def _expected_reasoning(self, prompt: Prompt, budget: int | None, ids: list[int]) -> Thinking | None:
        """Returns the reasoning section that the output is expected to open with, or None if none is expected."""
        reasoning_format, source = self._parsed_reasoning_format, prompt.source
        if reasoning_format is None:
            if budget is not None:
                problem = " needs a model that thinks, and a --reasoning-parser that fits it."
                raise InvalidRequestError((Field("thinking_budget"), problem), "custom_params")
            return None
        if prompt.require_reasoning or budget is not None:
            require_tokenizer(self._tokenizer, "require_reasoning" if budget is None else "thinking_budget")
        if prompt.require_reasoning:
            section: Thinking | None = Thinking(reasoning_format.start, reasoning_format.end, begun=True)
        elif not isinstance(source, Conversation):
            section = None if budget is None else reasoning_format.after(self._tail(ids), wanted=True)
        elif source.continue_final_message and source.messages:
            section = reasoning_format.continuing(continued_text(source.messages[-1], reasoning_format.start))
        else:
            section = reasoning_format.after(
                self._tail(ids), _wants_reasoning(source.think, source.template_kwargs or {})
            )
        return section and replace(section, budget=budget)

    def _possible_reasoning(self, source: Conversation, ids: list[int]) -> Thinking:
        """Returns the reasoning section to allow for when no reasoning is expected.

        A model may reason although it was told not to, or although the reasoning parser is off.
        """
        reasoning_format = self._reasoning_format
        if source.continue_final_message and source.messages:
            begun = reasoning_format.continuing(continued_text(source.messages[-1], reasoning_format.start)) is not None
        else:
            begun = self._tail(ids).rstrip().endswith(reasoning_format.start)
        return Thinking(reasoning_format.start, reasoning_format.end, begun=begun)

    def _tail(self, ids: list[int]) -> str:
        # A marker that is inferred from a template may be a whole sentence. It has at most one token for each byte.
        length = _TAIL_TOKENS + len(self._reasoning_format.start.encode(errors="replace"))
        return self._tokenizer.decode(ids[-length:], skip_special_tokens=False)

    def _special_tokens(self, *markers: str) -> list[int]:
        """Returns the ids of the special tokens that occur in any of the markers."""
        texts = ((token, self._tokenizer.token_text(token)) for token in self._tokenizer.special_ids if markers)
        return [token for token, text in texts if any(text in marker for marker in markers)]


def _has_text_markers(chat_format: ChatFormat) -> bool:
    """Returns whether even a plain answer has markers, which the parser must drop."""
    return bool(chat_format.text_starts or chat_format.text_ends or chat_format.message_start)


def _wants_reasoning(think: bool | None, template_kwargs: dict[str, Any]) -> bool:
    """A switch in `template_kwargs` overrides `think`. If neither is set, the model reasons."""
    switches = (template_kwargs.get(name) for name in _REASONING_SWITCHES)
    return next((bool(switch) for switch in (*switches, think) if switch is not None), True)


def _after_reasoning(grammar: Grammar | None, reasoning: Thinking | None) -> Grammar | None:
    """Returns a grammar that takes effect only after the reasoning, and that enforces any `thinking_budget`."""
    if grammar:
        return replace(grammar, thinking=reasoning)
    return Grammar("thinking_budget", "", reasoning) if reasoning and reasoning.budget is not None else None
