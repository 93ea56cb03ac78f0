"""Infers the markers around reasoning and around text from the way in which a chat template writes a turn."""

from typing import Final

from msgspec.structs import replace

from headrace.text.chat.formats.description import ChatFormat, ReasoningFormat
from headrace.text.chat.formats.marker_text import (
    MARKER,
    atoms,
    closing_markers,
    common_prefix,
    common_suffix,
    without_leading,
)
from headrace.text.chat.formats.probes import FIRST, REASONING, TEXT, Probes, Turn
from headrace.text.chat.formats.round_trip import without_empty_reasoning

_REASONING_WORDS: Final = ("think", "thought", "reason")


def infer_reasoning(probes: Probes) -> ReasoningFormat | None:
    """Returns the markers that the template writes around an earlier turn's reasoning."""
    reasoning = _markers_around_reasoning(probes, probes.reasoning) if probes.reasoning else None
    # A model never writes the probes' own words, so such a marker would leave the reasoning open for ever.
    if reasoning and any(word in marker for marker in reasoning.markers for word in (TEXT, FIRST.name)):
        return None
    return reasoning


def _markers_around_reasoning(probes: Probes, turn: Turn) -> ReasoningFormat | None:
    before, _, after = turn.output.partition(REASONING)
    if not (start := before.strip() or _start_in_prompt(probes, turn)):
        return None
    between, has_text, _ = after.partition(TEXT)
    if has_text and probes.text:
        # What also comes before the text of a turn without reasoning belongs to the text.
        opens_text = common_suffix(between, probes.text.output.partition(TEXT)[0])
        if end := between.removesuffix(opens_text).strip():
            # The header of the answer's next message may follow the end marker. The prompt ends with that header too.
            header = end.removeprefix(atoms(end)[0])
            is_header = MARKER.search(header) and turn.prompt.rstrip().endswith(header.strip())
            return ReasoningFormat(start, atoms(end)[0] if is_header else end)
    # Nothing shows where the end marker stops, so it is taken to be as many markers as the start is, or else one line.
    stops = [marker.end() for marker in MARKER.finditer(between)][: len(MARKER.findall(start))]
    end = (between[: stops[-1]] if stops else between.lstrip().partition("\n")[0]).strip()
    call = probes.one_call
    if not has_text and call and end in call.output and start not in probes.generation_prompt + call.output:
        return None  # This is the start of a call, so nothing would end the reasoning of an answer without one.
    return ReasoningFormat(start, end) if end else None


def mentioned_reasoning(probes: Probes) -> ReasoningFormat | None:
    """Returns the reasoning markers of a template that never writes earlier reasoning.

    Such a template may open the reasoning in its generation prompt, or name the markers in its instructions. A marker
    counts only if the template's source also has the matching end marker. The prompt may just as well open the answer's
    text, so either the marker's name must speak of reasoning, or the template must remove what it encloses.
    """
    last = atoms(probes.generation_prompt.rstrip())[-1:]
    ending = probes.text.output + probes.text.end if probes.text else ""
    named = [each for each in MARKER.findall(probes.instructions) if _names_reasoning(each)]
    for start in [*filter(MARKER.fullmatch, last), *list(dict.fromkeys(named))[:16]]:
        for end in closing_markers(start):
            # This excludes a marker that opens the whole turn, such as `<assistant>`.
            is_paired = end in probes.source and end not in ending.partition(TEXT)[2]
            if is_paired and (_names_reasoning(start) or probes.drops_text_before(end)):
                return ReasoningFormat(start, end)
    return None


def _names_reasoning(marker: str) -> bool:
    return any(word in marker.lower() for word in _REASONING_WORDS)


def with_inferred_text_markers(chat_format: ChatFormat, probes: Probes) -> ChatFormat:
    """Adds the markers that the template writes before and after the text of a plain answer."""
    if (turn := probes.text) is None:
        return chat_format
    before, _, after = without_empty_reasoning(turn, chat_format.reasoning).partition(TEXT)
    start, end = before.strip(), after.strip()
    if not start:
        # The generation prompt may open the text, as Command A's does.
        opener = "".join(atoms(turn.prompt.rstrip())[-1:])
        is_header = turn.end.lstrip().startswith(opener)
        return replace(
            chat_format, text_ends=_with_first("" if is_header else _closer(opener, after), chat_format.text_ends)
        )
    if _is_turn_header(start, probes) and not _closer(start, after):
        return chat_format
    # A user's text may end with the same marker, which then looked like a part of the end of the turn.
    ends = _with_first(end or _closer(start, turn.end), chat_format.text_ends)
    # The model may stop only at the turn's last marker. What comes before that is its own if it uses no new marker.
    unwritten = turn.end[: max((marker.start() for marker in MARKER.finditer(turn.end)), default=0)].strip()
    known = "".join((*ends, chat_format.reasoning.end if chat_format.reasoning else ""))
    if (markers := MARKER.findall(unwritten)) and all(marker in known for marker in markers):
        ends = _with_last(unwritten, ends)
    return replace(chat_format, text_starts=_with_first(start, chat_format.text_starts), text_ends=ends)


def with_other_text_markers(chat_format: ChatFormat, probes: Probes, turn: Turn | None) -> ChatFormat:
    """Adds the markers that the template writes around text only after reasoning, or only before a call."""
    if turn is None or TEXT not in turn.output:
        return chat_format
    before, _, after = without_empty_reasoning(turn, chat_format.reasoning).partition(TEXT)
    if chat_format.reasoning and REASONING in before:
        before = before.partition(chat_format.reasoning.end)[2]
    start = without_leading(before, [chat_format.message_start]).strip()
    is_known = start in map(str.strip, chat_format.text_starts)
    if not start or is_known or REASONING in start or FIRST.name in start or _is_turn_header(start, probes):
        return chat_format
    ends = _with_last(_closer(start, after), chat_format.text_ends)
    return replace(chat_format, text_starts=_with_last(start, chat_format.text_starts), text_ends=ends)


def _is_turn_header(start: str, probes: Probes) -> bool:
    """Without a generation prompt, what comes before the text is the turn's header if other turns begin with it."""
    return not probes.has_header and atoms(start)[0] in probes.instructions


def _closer(opener: str, text: str) -> str:
    """Returns the marker that closes `opener` if the text starts with it, or else an empty string."""
    closers = closing_markers(opener) if MARKER.fullmatch(opener) else []
    return next(filter(text.lstrip().startswith, closers), "")


def as_series_of_messages(chat_format: ChatFormat, probes: Probes) -> ChatFormat:
    """Adds the header with which the template starts a new message after the reasoning, if it does."""
    turn, reasoning = probes.reasoning, chat_format.reasoning
    if turn is None or reasoning is None or not chat_format.text_starts:
        return chat_format
    first, *others = chat_format.text_starts
    header = turn.output.partition(reasoning.end)[2].partition(first)[0].strip()
    if not header and not probes.has_header and MARKER.fullmatch(header := common_prefix(reasoning.start, first)):
        # The prompt leaves even the first header to the model, so the header was taken for a part of both markers.
        reasoning = replace(reasoning, start=reasoning.start.removeprefix(header))
        chat_format = replace(chat_format, reasoning=reasoning, text_starts=(first.removeprefix(header), *others))
    elif not header or not turn.prompt.rstrip().endswith(header):
        return chat_format
    return replace(chat_format, message_start=header, text_ends=_with_first(reasoning.end, chat_format.text_ends))


def _start_in_prompt(probes: Probes, turn: Turn) -> str:
    """Returns the start marker if it is the generation prompt that writes it."""
    # What the prompt has and a rendered turn lacks either opens the reasoning, or already closes it.
    unwritten = probes.generation_prompt.removeprefix(turn.prompt).strip()
    if not turn.output.partition(REASONING)[2].lstrip().startswith(unwritten):
        return unwritten
    if probes.text and probes.text.prompt == turn.prompt and probes.text.output.lstrip().startswith(TEXT):
        return ""  # Text can follow this prompt directly, so the prompt opens no reasoning.
    last = "".join(filter(MARKER.fullmatch, atoms(turn.prompt.rstrip())[-1:]))
    # If the prompt for an answer without reasoning ends in the same marker, the start is all that tells the two apart.
    other = probes.prompt_without_reasoning()
    if last and other.rstrip().endswith(last) and other != turn.prompt:
        shared = common_prefix(turn.prompt, other)
        start = turn.prompt.removeprefix(shared).strip()
        # A bare word is the name of a section, and the marker before it opens that section.
        return "".join(filter(MARKER.fullmatch, atoms(shared)[-1:])) + start if start[:1].isalpha() else start
    return last


def _with_first(marker: str, others: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((marker, *others))) if marker else others


def _with_last(marker: str, others: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*others, marker))) if marker else others
