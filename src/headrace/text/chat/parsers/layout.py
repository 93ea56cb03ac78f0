"""Cuts a `CallForm` into the markers that the parser looks for one at a time, so that it can do without one."""

import re
from functools import lru_cache
from itertools import takewhile
from typing import Final

from msgspec import Struct

from headrace.text.chat.formats.description import CallForm, JsonCall, Part

_BETWEEN_MARKERS: Final = re.compile(r"\n|(?<=[>`])(?=<)")


class Layout(Struct, frozen=True, kw_only=True):
    """The markers of a form, without whitespace. The comments show Qwen3-Coder's or DeepSeek's."""

    section_opening: tuple[str, ...]  # <calls▁begin>
    call_opening: tuple[str, ...]  # <tool_call>, <function=
    body: tuple[Part, ...]  # from the first part that is not a literal to the last
    call_closing: tuple[str, ...]  # </function>, </tool_call>
    separator: tuple[str, ...]
    section_closing: tuple[str, ...]  # <calls▁end>
    # The strings at which a run of calls begins. There are none if the form begins with the bare name.
    openers: tuple[str, ...]
    # The later markers of the opening, at which a call begins if the model leaves out the first.
    inner_openers: tuple[str, ...]
    # The start of a JSON call that has lost all of its opening, or "". Only its closing marker shows that it is a call.
    bare_opener: str

    @property
    def opening(self) -> tuple[str, ...]:
        return self.section_opening + self.call_opening

    @property
    def closing(self) -> tuple[str, ...]:
        return self.call_closing + self.section_closing

    @property
    def has_bare_calls(self) -> bool:
        """Whether a section's calls begin with their names, and have only whitespace between them."""
        return bool(self.section_closing) and not (self.call_opening or self.separator or self.call_closing)

    @property
    def is_json(self) -> bool:
        return isinstance(self.body[0], JsonCall)


def markers_in(literal: str) -> tuple[str, ...]:
    """Splits a literal at its line breaks, and between two tags."""
    return tuple(filter(None, map(str.strip, _BETWEEN_MARKERS.split(literal))))


@lru_cache(maxsize=256)
def layout_of(form: CallForm) -> Layout:
    head = [str(part) for part in takewhile(lambda part: isinstance(part, str), form.parts)]
    tail = [str(part) for part in takewhile(lambda part: isinstance(part, str), reversed(form.parts))][::-1]
    body = form.parts[len(head) : len(form.parts) - len(tail)]
    start, end, separator = form.start.strip(), form.end.strip(), markers_in(form.separator or "")
    section_opening, section_closing = markers_in(start), markers_in(end)
    call_opening, call_closing = markers_in("".join(head)), markers_in("".join(tail))
    is_list = separator == (",",) and start.endswith("[") and end.startswith("]")
    if is_list:
        section_opening, section_closing = (*markers_in(start[:-1]), "["), ("]", *markers_in(end[1:]))
    opening = section_opening + call_opening
    openers, bare_opener = opening[:1], ""
    if isinstance(keys := body[0], JsonCall):
        first_key = keys.id_key if keys.id_first else keys.name_key
        json_start = f'{{"{first_key}"' if first_key else '{"'
        if not opening:
            openers = (json_start, '{"type": "function"')
        elif opening == ("[",):
            openers = (f"[{json_start}",)
        elif call_opening and call_closing and not section_opening:
            # Models also put a list of calls, or several calls, between one pair of markers.
            call_opening, call_closing, separator = (*call_opening, "["), ("]", *call_closing), (*separator, ",")
            bare_opener = json_start
    return Layout(
        section_opening=section_opening,
        call_opening=call_opening,
        body=body,
        call_closing=call_closing,
        separator=separator,
        section_closing=section_closing,
        openers=openers,
        inner_openers=tuple(marker for marker in opening[1:] if "<" in marker),
        bare_opener=bare_opener,
    )
