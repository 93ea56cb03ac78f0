"""Works out whether an output starts inside reasoning, which grammar constrains it and which parser reads it."""

from typing import Final

from msgspec.structs import replace

from headrace.core.constraint import Grammar, Thinking
from headrace.core.errors import Field, InvalidRequestError
from headrace.service.chat.answer_plan import AnswerPlan
from headrace.service.chat.continuation import continued_text
from headrace.service.chat.tools import answer_grammar, callable_functions
from headrace.service.protocol.call import Conversation, Prompt
from headrace.service.protocol.sampling import Sampling
from headrace.text.chat.formats.choice import FormatChoice
from headrace.text.chat.formats.description import ReasoningFormat
from headrace.text.served import require_tokenizer
from headrace.text.tokenizer import Tokenizer

# How many tokens at the end of a prompt are decoded to look for a reasoning marker. This is enough for a marker and the
# line breaks after it.
_TAIL_TOKENS: Final = 16


class AnswerPlanner:
    """Makes each prompt's `AnswerPlan`, on any thread. `lists_tools` says whether the chat template shows tools."""

    def __init__(self, choice: FormatChoice, tokenizer: Tokenizer, lists_tools: bool) -> None:
        self._choice, self._tokenizer, self._lists_tools = choice, tokenizer, lists_tools
        chat_format = choice.format
        # `--reasoning-parser none` stops reasoning from being separated from the answer. The model's markers are still
        # kept in `_reasoning_format`, because they are needed to ignore tool calls inside reasoning.
        self._reasoning_format = chat_format.reasoning or ReasoningFormat()
        # The same format, or None if there is no reasoning parser. A series of messages is always parsed.
        is_parsed = choice.reasoning_parser or chat_format.message_start
        self._parsed_reasoning_format = chat_format.reasoning if is_parsed else None
        self._tool_tokens = self._special_tokens(*chat_format.answer_markers())
        self._reasoning_tokens = self._special_tokens(*self._reasoning_format.every_marker)

    def plan(self, prompt: Prompt, sampling: Sampling, ids: list[int]) -> AnswerPlan:
        """Returns how the outputs for a prompt are constrained and parsed. `ids` are the prompt's token ids."""
        expected_reasoning, source = self._expected_reasoning(prompt, sampling.thinking_budget, ids), prompt.source
        if not isinstance(source, Conversation):
            return AnswerPlan(
                grammar=_after_reasoning(sampling.grammar, expected_reasoning), thinking=expected_reasoning
            )
        functions, tool_use = callable_functions(source), source.tool_use
        if functions and self._choice.tools_refusal and not (tool_use.required and self._choice.takes_forced_calls):
            raise InvalidRequestError(self._choice.tools_refusal, "tools")
        parameters_by_name = {function.name: function.parameters for function in functions}
        chat_format, tail = self._choice.format, self._tail(ids)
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
        if tool_use.required and not self._lists_tools:
            tool_use = replace(tool_use, parallel=False)
        has_budget = expected_reasoning is not None and expected_reasoning.budget is not None
        grammar = answer_grammar(
            chat_format, functions, tool_use, sampling.grammar, in_text=in_text, has_budget=has_budget
        )
        shown = [
            *(self._tool_tokens if functions or chat_format.marks_text else ()),
            *(self._reasoning_tokens if expected_reasoning or functions or chat_format.message_start else ()),
        ]
        # A grammar for optional tool calls takes effect when the model begins a tool call. That must not happen inside
        # reasoning, even reasoning that was not expected.
        grammar_skips_reasoning = (
            chat_format.reasoning is not None and not tool_use.required and sampling.grammar is None
        )
        return AnswerPlan(
            grammar=_after_reasoning(grammar, possible_reasoning if grammar_skips_reasoning else expected_reasoning),
            thinking=expected_reasoning,
            separate_reasoning=source.separate_reasoning and self._choice.reasoning_parser is not None,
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
            section = reasoning_format.after(self._tail(ids), source.wants_reasoning)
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


def _after_reasoning(grammar: Grammar | None, reasoning: Thinking | None) -> Grammar | None:
    """Returns a grammar that takes effect only after the reasoning, and that enforces any `thinking_budget`."""
    if grammar:
        return replace(grammar, thinking=reasoning)
    return Grammar("thinking_budget", "", reasoning) if reasoning and reasoning.budget is not None else None
