"""Chooses the served model's chat format at launch, from the flags, the checkpoint and the chat template."""

import logging
from collections.abc import Iterator
from typing import Final, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from headrace.core.errors import LaunchError
from headrace.text.chat.formats import instructions
from headrace.text.chat.formats.builtin import FORMATS, HERMES
from headrace.text.chat.formats.call_inference import with_inferred_calls
from headrace.text.chat.formats.description import (
    CallForm,
    ChatFormat,
    JsonCall,
    OneOf,
    PythonArguments,
    ReasoningFormat,
)
from headrace.text.chat.formats.inference import (
    as_series_of_messages,
    infer_reasoning,
    mentioned_reasoning,
    with_inferred_text_markers,
    with_other_text_markers,
)
from headrace.text.chat.formats.names import REASONING_PARSERS, TOOL_CALL_PARSERS
from headrace.text.chat.formats.probes import Probes, Turn
from headrace.text.chat.formats.response_template import UnsupportedResponseTemplateError, convert_response_template
from headrace.text.chat.formats.round_trip import (
    as_tool_calls,
    misread_turn,
    reads_calls,
    reads_reasoning,
    reads_text,
    reads_turn,
)
from headrace.text.chat.formats.writer import write_calls
from headrace.text.chat.template import ChatTemplate

log = logging.getLogger(__name__)

# These stand in for a parser's name if the format has none.
DECLARED: Final = "response_template"
INFERRED: Final = "inferred"
# SGLang 1.0 and its gateway know these formats by another name than `FORMATS` does.
_REPORTED_NAMES: Final = {"hermes": "qwen", "glm45": "glm"}


class FormatChoice(Struct, frozen=True, kw_only=True):
    """A model's chat format, and what to report about it."""

    format: ChatFormat  # It always has calls, which are Hermes's if the model has none that can be parsed.
    tool_call_parser: str | None
    reasoning_parser: str | None  # None if reasoning stays in the text, although `format` may have its markers
    tools_refusal: str | None  # why a request with tools is refused, if it is
    takes_forced_calls: bool  # whether a request that forces a call is served, since a grammar then gives the format
    summary: str  # one line on the format and where it came from


class _Calls(NamedTuple):
    name: str
    origin: str
    format: ChatFormat


class _Reasoning(NamedTuple):
    name: str
    origin: str
    format: ReasoningFormat


def choose_format(
    template: ChatTemplate, response_template: object = None, tool_flag: str = "auto", reasoning_flag: str = "auto"
) -> FormatChoice:
    """Returns the first format that reads back what the template writes.

    The candidates are the flag's format, the checkpoint's `response_template`, the built-in formats and one that is
    inferred from the template. A flag that fails this round trip is still obeyed if every other candidate fails too.
    """
    tool_flag, reasoning_flag = _completed_flags(tool_flag, reasoning_flag)
    probes, declared = Probes(template), _declared_format(response_template)
    reasoning = _choose_reasoning(probes, declared, reasoning_flag)
    plain = ChatFormat(reasoning=reasoning.format if reasoning else None)
    calls = _choose_calls(probes, plain, declared, tool_flag)
    if calls and calls.format.message_start and calls.format.reasoning:
        name = calls.name if calls.name in REASONING_PARSERS else reasoning.name if reasoning else calls.name
        reasoning = _Reasoning(name, reasoning.origin if reasoning else calls.origin, calls.format.reasoning)
    refusal = None if calls else _refusal(probes)
    if calls:
        chat_format, tools = calls.format, f"{calls.name} ({calls.origin})"
    else:
        chat_format = replace(_completed(declared, plain, probes), calls=_fallback_forms(probes))
        tools = "no format of its own, so Hermes's"
        if refusal:
            tools = "refused (no parser reads the template's format)" if probes.one_call else "only when forced"
    separated = reasoning if reasoning_flag != "none" else None
    if turn := misread_turn(chat_format, probes):
        example = _excerpt(turn)
        log.warning("Markers or reasoning may stay in `content`: this sample answer does not parse back: %r", example)
    return FormatChoice(
        format=chat_format,
        tool_call_parser=calls.name if calls else None,
        reasoning_parser=separated.name if separated else None,
        tools_refusal=refusal,
        takes_forced_calls=calls is not None or probes.one_call is None,
        summary=f"tool calls: {tools}; reasoning: {f'{separated.name} ({separated.origin})' if separated else 'none'}",
    )


def _completed_flags(tool_flag: str, reasoning_flag: str) -> tuple[str, str]:
    """A format whose output is a series of messages covers reasoning and calls together, so either flag selects it."""
    tool_flag, reasoning_flag = ("auto" if flag == DECLARED else flag for flag in (tool_flag, reasoning_flag))
    for name in (tool_flag, reasoning_flag):
        family = TOOL_CALL_PARSERS.get(name)
        if family and family.message_start and family.reasoning:
            tool_flag = name if tool_flag == "auto" else tool_flag
            reasoning = REASONING_PARSERS.get(reasoning_flag, family.reasoning)
            if TOOL_CALL_PARSERS[tool_flag] != family or reasoning != family.reasoning:
                raise LaunchError(f"--tool-call-parser and --reasoning-parser must both be {name}, if one is.")
    return tool_flag, reasoning_flag


def _declared_format(response_template: object) -> ChatFormat:
    try:
        return ChatFormat() if response_template is None else convert_response_template(response_template)
    except UnsupportedResponseTemplateError as error:
        log.warning("The response_template in tokenizer_config.json is ignored: %r", str(error))
        return ChatFormat()


def _choose_reasoning(probes: Probes, declared: ChatFormat, flag: str) -> _Reasoning | None:
    flagged = _Reasoning(flag, "--reasoning-parser", REASONING_PARSERS[flag]) if flag in REASONING_PARSERS else None
    candidates = [flagged] if flagged else []
    if declared.reasoning:
        candidates.append(_Reasoning(DECLARED, "from the checkpoint", declared.reasoning))
    built_in = [_Reasoning(name, "built in", each) for name, each in REASONING_PARSERS.items() if not each.always]
    inferred = infer_reasoning(probes)
    if turn := probes.reasoning:
        candidates += [*built_in, *([_Reasoning(INFERRED, "from the template", inferred)] if inferred else [])]
        proven = next((each for each in candidates if reads_reasoning(each.format, turn)), None)
        if flagged and proven and proven is not flagged:
            log.warning("--reasoning-parser %s does not fit the chat template, whose own markers are used.", flag)
        if proven or flagged:
            return proven or flagged
        candidates = []
    candidates += [each for each in built_in if _mentions(probes, each)]
    # A rendered turn may lack a start marker that the generation prompt has.
    is_opened = inferred is not None and probes.generation_prompt.rstrip().endswith(inferred.start)
    if mentioned := inferred if is_opened else mentioned_reasoning(probes):
        candidates.append(_Reasoning(INFERRED, "from the template", mentioned))
    return next(iter(candidates), None)


def _mentions(probes: Probes, reasoning: _Reasoning) -> bool:
    """Many templates have only the end marker, at which they cut off earlier reasoning. OLMo 3's has only the start."""
    if probes.generation_prompt.rstrip().endswith(reasoning.format.start):
        return True
    family, source = FORMATS.get(reasoning.name), probes.source
    # Where the output is a series of messages, the end marker ends any message, and so says nothing by itself.
    needs_start = family is not None and bool(family.message_start)
    return reasoning.format.end in source and (not needs_start or reasoning.format.start in source)


def _choose_calls(probes: Probes, plain: ChatFormat, declared: ChatFormat, flag: str) -> _Calls | None:
    """`plain` is the format without calls: it has only the chosen reasoning markers."""

    def first_proven(candidates: Iterator[_Calls]) -> _Calls | None:
        for candidate in candidates:
            if reads_calls(completed := _completed(candidate.format, plain, probes), probes):
                return candidate._replace(format=_with_parallel_calls(completed, probes))
        return None

    if flag == "auto":
        return _with_taught_python(first_proven(_candidates(probes, plain, declared)), probes, plain)
    named = TOOL_CALL_PARSERS[flag]
    flagged = _Calls(flag, "--tool-call-parser", _completed(named, plain, probes))
    if (turn := probes.one_call) is None:
        return flagged
    if proven := first_proven(flagged._replace(format=each) for _, each in _matching_forms({flag: named}, turn)):
        return proven
    if (proven := first_proven(_candidates(probes, plain, declared))) is None:
        if (taught := _with_taught_python(None, probes, plain)) and taught.format.calls == named.calls:
            return flagged
        log.warning("--tool-call-parser %s cannot read the calls that the chat template writes.", flag)
        return flagged._replace(origin="--tool-call-parser, though it does not fit the template")
    log.warning("--tool-call-parser %s does not fit the chat template, whose own format is used.", flag)
    # The flag may be right about a model that was fine-tuned to another format, so its calls are still read.
    return proven._replace(format=_also_reading(proven.format, named, probes))


def _also_reading(chat_format: ChatFormat, other: ChatFormat, probes: Probes) -> ChatFormat:
    """Adds the forms of another format, if the parser can tell the two apart."""
    both = replace(chat_format, calls=tuple(dict.fromkeys((*chat_format.calls, *other.calls))))
    return both if other.message_start == both.message_start and reads_calls(both, probes) else chat_format


def _with_taught_python(proven: _Calls | None, probes: Probes, plain: ChatFormat) -> _Calls | None:
    """Also reads Python calls if the template asks for them, since it may write earlier calls in another way.

    Llama 4's template writes those as JSON. vLLM's templates for Llama 3.2 and Gemma 3 leave out quotes or commas, so
    no format is `proven`. Their models still write valid Python, and a call without arguments must parse back.
    """
    turn = probes.empty_call
    name = turn and instructions.named_format(probes.instructions + turn.output)
    if not (turn and name) or PythonArguments() not in FORMATS[name].calls[0].parts:
        return proven
    if proven:
        return proven._replace(format=_also_reading(proven.format, FORMATS[name], probes))
    taught = _completed(FORMATS[name], plain, probes)
    return _Calls(name, "built in, named by the template", taught) if reads_turn(taught, turn) else None


def _fallback_forms(probes: Probes) -> tuple[CallForm, ...]:
    """Returns Hermes's form, in which the server describes tools, and any other whose markers the template has.

    DeepSeek's original template has code for calls that no request reaches. V3 knows that format and R1's distillations
    do not, so both formats are read.
    """
    name = instructions.marked_format(probes.source)
    if name is None or FORMATS[name].message_start or "tool_calls" not in probes.source:
        return HERMES.calls
    return tuple(dict.fromkeys((*HERMES.calls, *FORMATS[name].calls)))


def _candidates(probes: Probes, plain: ChatFormat, declared: ChatFormat) -> Iterator[_Calls]:
    def inferred() -> ChatFormat | None:
        return with_inferred_calls(_completed(plain, plain, probes), probes)

    if declared.calls:
        # A pattern leaves whitespace open. The template shows how the model spaces a call, so that form is written.
        fits = reads_calls(replace(declared, reasoning=plain.reasoning), probes)
        if fits and (spelled := inferred()):
            forms = tuple(dict.fromkeys((*spelled.calls, *declared.calls)))
            yield _Calls(DECLARED, "from the checkpoint", replace(declared, calls=forms))
        yield _Calls(DECLARED, "from the checkpoint", declared)
        log.warning("The response_template in tokenizer_config.json cannot read the chat template's tool calls.")
    if turn := probes.one_call:
        for name, matching in _matching_forms(FORMATS, turn):
            yield _Calls(_REPORTED_NAMES.get(name, name), "built in", matching)
        if chat_format := inferred():
            yield _Calls(INFERRED, "from the template", chat_format)
    elif probes.lists_tools and (named := instructions.named_format(probes.instructions)):
        yield _Calls(_REPORTED_NAMES.get(named, named), "built in, named by the template", FORMATS[named])
    elif probes.lists_tools and (form := instructions.exemplified_form(probes.instructions)):
        yield _Calls(INFERRED, "from the template's instructions", ChatFormat(calls=(form,)))
    elif turn := probes.text:
        # The headers of a format with messages identify it, even if the template writes no calls.
        for name, each in FORMATS.items():
            if each.message_start and any(turn.output.lstrip().startswith(start.strip()) for start in each.text_starts):
                yield _Calls(name, "built in", each)


def _matching_forms(formats: dict[str, ChatFormat], turn: Turn) -> list[tuple[str, ChatFormat]]:
    """Returns each format that has a form whose literals are all in the turn, with that form first.

    The parser forgives slips, so it may accept a turn in a format that is merely similar. This check does not.
    """
    text, calls = turn.output + turn.end, as_tool_calls(turn.calls)
    unspaced = "".join(text.split())
    found = []
    for name, chat_format in formats.items():
        if chat_format.message_start not in turn.prompt + text:
            continue
        for position, form in enumerate(chat_format.calls):
            if all("".join(literal.split()) in unspaced for literal in _required_literals(form)):
                rank = position > 0, write_calls(form, calls).strip() not in text
                forms = form, *(each for each in chat_format.calls if each is not form)
                found.append((rank, name, replace(chat_format, calls=forms)))
    return [(name, chat_format) for _, name, chat_format in sorted(found, key=lambda each: each[0])]


def _required_literals(form: CallForm) -> Iterator[str]:
    parts = tuple(part for part in form.parts if not isinstance(part, OneOf))
    yield from replace(form, parts=parts, separator="").literals()
    for part in parts:
        if isinstance(part, JsonCall) and part.name_key:
            yield from (f'"{part.name_key}"', f'"{part.arguments_key}"')


def _completed(chat_format: ChatFormat, plain: ChatFormat, probes: Probes) -> ChatFormat:
    """Gives a format the chosen reasoning markers, and the template's markers around text if it needs them."""
    if not (chat_format.message_start and chat_format.reasoning):
        chat_format = replace(chat_format, reasoning=plain.reasoning)
    if not reads_text(chat_format, probes):
        wrapped = with_inferred_text_markers(chat_format, probes)
        series, after_reasoning = (
            as_series_of_messages(wrapped, probes),
            with_other_text_markers(wrapped, probes, probes.reasoning),
        )
        candidates = wrapped, series, after_reasoning
        chat_format = next((each for each in candidates if reads_text(each, probes)), chat_format)
    return with_other_text_markers(chat_format, probes, probes.text_and_call)


def _with_parallel_calls(chat_format: ChatFormat, probes: Probes) -> ChatFormat:
    """Adds a separator to a form that has one call an answer, if this template writes several."""
    form, *others = chat_format.calls
    if form.separator is not None or (turn := probes.two_calls) is None:
        return chat_format
    first, second = (write_calls(form, [call]) for call in as_tool_calls(turn.calls))
    separator, found, _ = turn.output.partition(first)[2].partition(second)
    if not found and chat_format.message_start:
        separator = "".join(chat_format.text_ends[:1]) + chat_format.message_start
    parallel = replace(chat_format, calls=(replace(form, separator=separator), *others))
    return parallel if (found or chat_format.message_start) and reads_calls(parallel, probes) else chat_format


def _refusal(probes: Probes) -> str | None:
    advice = "Launch with --tool-call-parser if the model also knows a supported format."
    if turn := probes.one_call:
        example = _excerpt(turn)
        return f"This model's chat template writes tool calls in a format that cannot be parsed: {example!r}. {advice}"
    if probes.lists_tools:
        problem = "This model's chat template lists tools, but does not show how to write a call in a known format"
        return f"{problem}, so `tool_choice` must force a call. {advice}"
    return None


def _excerpt(turn: Turn) -> str:
    return turn.output.strip()[:200].encode(errors="replace").decode()
