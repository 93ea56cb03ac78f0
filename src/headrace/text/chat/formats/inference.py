"""Infers the markers around reasoning and around text from the way in which a chat template writes a turn."""

from typing import Final

from msgspec.structs import replace

from headrace.text.chat.formats.description import ChatFormat, ReasoningFormat
from headrace.text.chat.formats.marker_text import MARKER, atoms, closing_markers, common_prefix, common_suffix
from headrace.text.chat.formats.probes import REASONING, TEXT, Probes, Turn
from headrace.text.chat.formats.round_trip import without_empty_reasoning

_REASONING_WORDS: Final = ("think", "thought", "reason")


def infer_reasoning(probes: Probes) -> ReasoningFormat | None:
    """Returns the markers that the template writes around an earlier turn's reasoning."""
    if (turn := probes.reasoning) is None:
        return None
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
    return ReasoningFormat(start, end) if end else None


def mentioned_reasoning(probes: Probes) -> ReasoningFormat | None:
    """Returns the reasoning markers of a template that never writes earlier reasoning.

    Such a template may open the reasoning in its generation prompt, or name the markers in its instructions. A marker
    counts only if the template's source also has the matching end marker.
    """
    last = atoms(probes.generation_prompt.rstrip())[-1:]
    ending = probes.text.output + probes.text.end if probes.text else ""
    named = [each for each in MARKER.findall(probes.instructions) if any(map(each.lower().count, _REASONING_WORDS))]
    for start in [*filter(MARKER.fullmatch, last), *list(dict.fromkeys(named))[:16]]:
        for end in closing_markers(start):
            # This excludes a marker that opens the whole turn, such as `<assistant>`.
            if end in probes.source and end not in ending.partition(TEXT)[2]:
                return ReasoningFormat(start, end)
    return None


def with_inferred_text_markers(chat_format: ChatFormat, probes: Probes) -> ChatFormat:
    """Adds the markers that the template writes before and after an answer's text."""
    if (turn := probes.text) is None:
        return chat_format
    before, _, after = without_empty_reasoning(turn, chat_format.reasoning).partition(TEXT)
    if not (start := before.strip()):
        return chat_format
    # Without a generation prompt, what comes before the text is the turn's header if other turns begin the same way.
    if not probes.has_header and atoms(start)[0] in probes.instructions:
        return chat_format
    if not (end := after.strip()):
        # A user's text may end with the same marker, which then looked like a part of the end of the turn.
        closers = closing_markers(start) if MARKER.fullmatch(start) else []
        end = next(filter(turn.end.startswith, closers), "")
    return replace(
        chat_format,
        text_starts=_with_first(start, chat_format.text_starts),
        text_ends=_with_first(end, chat_format.text_ends),
    )


def as_series_of_messages(chat_format: ChatFormat, probes: Probes) -> ChatFormat:
    """Adds the header with which the template starts a new message after the reasoning, if it does."""
    turn, reasoning = probes.reasoning, chat_format.reasoning
    if turn is None or reasoning is None or not chat_format.text_starts:
        return chat_format
    header = turn.output.partition(reasoning.end)[2].partition(chat_format.text_starts[0])[0].strip()
    if not header or not turn.prompt.rstrip().endswith(header):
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
        return turn.prompt.removeprefix(common_prefix(turn.prompt, other)).strip()
    return last


def _with_first(marker: str, others: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((marker, *others))) if marker else others
