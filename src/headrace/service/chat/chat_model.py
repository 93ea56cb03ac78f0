"""How the served model converses: its template, how it thinks and how it calls tools."""

from typing import Any, Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.config.server_args import ServerArgs
from headrace.core.constraint import Grammar, Thinking
from headrace.core.errors import InvalidRequestError
from headrace.core.multimodal import ImageInfo
from headrace.service.chat import harmony
from headrace.service.chat.rendering import Renderer
from headrace.service.chat.tools import callable_functions, tool_grammar
from headrace.service.protocol.call import Conversation, Prompt
from headrace.service.protocol.sampling import Sampling
from headrace.text.chat.control_tokens import ControlTokens
from headrace.text.chat.image_parts import BARE_TEMPLATE
from headrace.text.chat.message import plain_messages
from headrace.text.chat.parsers.answer import AnswerParser
from headrace.text.chat.parsers.harmony import FINAL, MARKERS, PARSER, HarmonyParser
from headrace.text.chat.parsers.reasoning import (
    DETECTED_FORMATS,
    REASONING_FORMATS,
    ReasoningFormat,
    detect_reasoning_parser,
)
from headrace.text.chat.parsers.tool_formats import HERMES, TOOL_FORMATS, Functions, ToolFormat, detect_tool_parser
from headrace.text.chat.template import ChatTemplate, load_chat_template
from headrace.text.chat.tool_turns import RESULT_OPEN, ToolTurns
from headrace.text.served import require_tokenizer
from headrace.text.tokenizer import Tokenizer

_THINKING_SWITCHES: Final = ("enable_thinking", "thinking")  # as templates spell it
_TAIL_TOKENS: Final = 16  # hold a marker and the line breaks after it


class AnswerPlan(Struct, frozen=True, kw_only=True):
    """How one prompt's answers are constrained and read."""

    grammar: Grammar | None = None
    thinking: Thinking | None = None
    separate_reasoning: bool = False
    thought_in_text: Thinking | None = None  # a thought that is not reported as reasoning, but still holds no call
    tool_format: ToolFormat | None = None
    functions: Functions = {}
    shown_tokens: frozenset[int] = frozenset()
    harmony_header: str | None = None  # of the message that the prompt leaves open; None for other formats

    def parser(self) -> AnswerParser | HarmonyParser | None:
        if self.harmony_header is not None:
            return HarmonyParser(self.harmony_header, self.functions, self.separate_reasoning)
        if self.thinking and self.separate_reasoning:
            return AnswerParser(self.thinking, self.tool_format, self.functions)
        if self.tool_format:
            return AnswerParser(self.thought_in_text, self.tool_format, self.functions, separate_reasoning=False)
        return None


class ChatModel:
    """Safe on any thread."""

    def __init__(
        self, args: ServerArgs, tokenizer_folder: str, tokenizer: Tokenizer, images: ImageInfo | None = None
    ) -> None:
        self._tokenizer = tokenizer
        if args.skip_tokenizer_init:
            self._template = ChatTemplate({}, {})
        else:
            bare = images is not None and images.bare_chat
            self._template = load_chat_template(tokenizer_folder, args.chat_template, images is not None, bare)
        source = self._template.source
        self.tool_call_parser = detect_tool_parser(source) if args.tool_call_parser == "auto" else args.tool_call_parser
        self._harmony = harmony.speaks_harmony(args, source)
        if self._harmony:
            self.tool_call_parser = PARSER
        detected = PARSER if self._harmony else detect_reasoning_parser(source)
        named = detected if args.reasoning_parser in ("auto", "none") else args.reasoning_parser
        self.reasoning_parser = None if args.reasoning_parser == "none" else named
        # Even without a parser, the markers of a thought tell which calls are real.
        self._thought = (DETECTED_FORMATS | REASONING_FORMATS)[named] if named else ReasoningFormat()
        self._may_think = named is not None
        self._reasoning = self._thought if self.reasoning_parser or self._harmony else None
        # A grammar can make any model write a format, so there is always one.
        self._tool_format = TOOL_FORMATS.get(self.tool_call_parser or "", HERMES)
        self._turns = ToolTurns(self._template, self._tool_format)
        tool_markers = MARKERS if self._harmony else self._tool_format.special
        self._tool_tokens = self._special_tokens(*tool_markers)
        self._thinking_tokens = self._special_tokens(*self._thought.markers)
        self._controls = None
        # Without a template there are no turns to forge, and such models take their task as a special token.
        if not args.allow_control_tokens_in_chat and source != BARE_TEMPLATE:
            placeholder = tokenizer.token_text(images.placeholder) if images else ""
            markers = (*tool_markers, *self._thought.markers, RESULT_OPEN, placeholder)
            self._controls = ControlTokens(tokenizer, "\n".join((self._template.written(), *markers)))
        self._renderer = Renderer(self._template, self._turns, self._controls, self._harmony)

    def render(self, conversation: Conversation) -> str:
        """The prompt may hold masked text, which only `encode` reads."""
        think = _wants_thought(conversation.think, conversation.template_kwargs or {})
        if self._harmony:
            conversation = harmony.fit(conversation, think)
        switches = {} if conversation.think is None else dict.fromkeys(_THINKING_SWITCHES, conversation.think)
        conversation = replace(conversation, template_kwargs=switches | (conversation.template_kwargs or {}))
        prompt = self._renderer.render(conversation)
        return harmony.without_thought(prompt) if self._harmony and not think else prompt

    def encode(self, prompt: str) -> list[int]:
        """A template writes its own special tokens, so none are added."""
        if self._controls:
            return self._controls.encode(prompt)
        return self._tokenizer.encode(prompt, add_special_tokens=False)

    def plan(self, prompt: Prompt, sampling: Sampling, ids: list[int]) -> AnswerPlan:
        thinking, source = self._thinking(prompt, sampling.thinking_budget, ids), prompt.source
        if not isinstance(source, Conversation):
            return AnswerPlan(grammar=_sleeping(sampling.grammar, thinking), thinking=thinking)
        functions, use = callable_functions(source), source.tool_use
        offered = {function.name: function.parameters for function in functions}
        if self._harmony:
            header = harmony.open_header(source, self._tail(ids))
            thinking = None if header.startswith(FINAL) else thinking
            return AnswerPlan(
                grammar=_sleeping(harmony.answer_grammar(functions, use, sampling.grammar, thinking, header), thinking),
                thinking=thinking,
                separate_reasoning=source.separate_reasoning and self.reasoning_parser is not None,
                functions=offered,
                shown_tokens=frozenset(self._tool_tokens),
                harmony_header=header,
            )
        if use.required and not self._turns.lists_tools:  # a model that never learnt to call repeats itself for ever
            use = replace(use, parallel=False)
        grammar = tool_grammar(self._tool_format.name, functions, use, sampling.grammar)
        shown = [*(self._tool_tokens if functions else ()), *(self._thinking_tokens if thinking or functions else ())]
        thought = thinking or self._unparsed_thought(source, ids)
        # A grammar of optional calls must not take hold of one that the model only thinks about.
        waits = self._may_think and not use.required and sampling.grammar is None
        return AnswerPlan(
            grammar=_sleeping(grammar, thought if waits else thinking),
            thinking=thinking,
            separate_reasoning=source.separate_reasoning,
            thought_in_text=thought,
            tool_format=self._tool_format if functions else None,
            functions=offered,
            shown_tokens=frozenset(shown),
        )

    def _thinking(self, prompt: Prompt, budget: int | None, ids: list[int]) -> Thinking | None:
        form, source = self._reasoning, prompt.source
        if form is None:
            if budget is not None:
                problem = "`thinking_budget` needs a model that thinks, and a --reasoning-parser that fits it."
                raise InvalidRequestError(problem, "custom_params")
            return None
        if prompt.require_reasoning or budget is not None:
            require_tokenizer(self._tokenizer, "require_reasoning" if budget is None else "thinking_budget")
        if prompt.require_reasoning:
            thinking: Thinking | None = Thinking(form.start, form.end, begun=True)
        elif not isinstance(source, Conversation):
            thinking = None if budget is None else form.after(self._tail(ids), wanted=True)
        elif source.continue_final_message and source.messages:
            thinking = form.continuing(plain_messages(source.messages[-1:])[0]["content"])
        else:
            thinking = form.after(self._tail(ids), _wants_thought(source.think, source.template_kwargs or {}))
        return thinking and replace(thinking, budget=budget)

    def _unparsed_thought(self, source: Conversation, ids: list[int]) -> Thinking:
        """A model may think although it was asked not to, or although no parser is on."""
        form = self._thought
        if source.continue_final_message and source.messages:
            begun = form.continuing(plain_messages(source.messages[-1:])[0]["content"]) is not None
        else:
            begun = self._tail(ids).rstrip().endswith(form.start)
        return Thinking(form.start, form.end, begun=begun)

    def _tail(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids[-_TAIL_TOKENS:], skip_special_tokens=False)

    def _special_tokens(self, *markers: str) -> list[int]:
        texts = ((token, self._tokenizer.token_text(token)) for token in self._tokenizer.special_ids if markers)
        return [token for token, text in texts if any(text in marker for marker in markers)]


def _wants_thought(think: bool | None, template_kwargs: dict[str, Any]) -> bool:
    switches = (template_kwargs.get(name) for name in _THINKING_SWITCHES)
    return next((bool(switch) for switch in (*switches, think) if switch is not None), True)


def _sleeping(grammar: Grammar | None, thinking: Thinking | None) -> Grammar | None:
    if grammar:
        return replace(grammar, thinking=thinking)
    return Grammar("thinking_budget", "", thinking) if thinking and thinking.budget is not None else None
