"""Renders a grid of bar charts as a self-contained SVG with its own background."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from html import escape
from typing import Final, TypeVar

from headrace.clients.bench.formatting import format_number
from headrace.clients.remote import printable

_Item = TypeVar("_Item")

_MARGIN: Final = 20
_COLUMN_WIDTH: Final = 170
_ROW_HEIGHT: Final = 22
_LABEL_WIDTH: Final = 58  # space for the number after the longest bar
_CHAR_WIDTH: Final = 8  # a generous character width, since there is no font to measure
_MAX_NAME: Final = 32
_COLOURS: Final = ("#1f77d0", "#d9822b", "#2f9e78", "#a371d6", "#d1607f", "#8b949e")
_STYLE: Final = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.card { fill: #ffffff; stroke: #d1d9e0 } .title { font-size: 16px } .title, .strong { font-weight: 600 }
.faint { font-size: 11px; fill: #59636e }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .card { fill: #151b23; stroke: #3d444d } .faint { fill: #9ea7b3 }
}"""


@dataclass(frozen=True)
class Column:
    title: str
    subtitle: str


@dataclass(frozen=True)
class Bar:
    series: str  # the name that decides the bar's row and colour
    column: Column
    value: float | None
    group: str = ""  # the heading that the bar's row is listed under
    flagged: bool = False  # whether the value gets an asterisk that points to the footnote
    scale: str = ""  # the name of its axis; bars in one column with the same name share a scale


def render_svg(title: str, bars: list[Bar], footnote: str = "") -> str:
    """Returns the SVG. Every scale starts at zero."""
    left = _MARGIN + _CHAR_WIDTH * max(len(_clipped(bar.series, _MAX_NAME)) for bar in bars) + 16
    columns = {
        column: left + _COLUMN_WIDTH * index for index, column in enumerate(_distinct(bar.column for bar in bars))
    }
    colours = {name: _COLOURS[n % len(_COLOURS)] for n, name in enumerate(_distinct(bar.series for bar in bars))}
    # Find the largest value on each scale. The bars are visited in ascending order, so the largest is written last.
    longest = {(bar.column, bar.scale): bar.value or 0 for bar in sorted(bars, key=lambda bar: bar.value or 0)}
    width = max(left + _COLUMN_WIDTH * len(columns), 600) + _MARGIN
    text_width = width - 2 * _MARGIN

    shapes = [_text(_MARGIN, 32, _clipped(title, text_width // 11), "title")]
    for column, x in columns.items():
        shapes += [_text(x, 60, _clipped(column.title, 21), "strong"), _text(x, 75, column.subtitle, "faint")]
    y = 76
    for group in _distinct(bar.group for bar in bars):
        y += 8
        if group:
            shapes.append(_text(_MARGIN, y + 13, group, "strong"))
            y += _ROW_HEIGHT - 2
        members = [bar for bar in bars if bar.group == group]
        for series in _distinct(bar.series for bar in members):
            shapes.append(_text(_MARGIN, y + 13, _clipped(series, _MAX_NAME)))
            for bar in (bar for bar in members if bar.series == series):
                shapes += _bar(bar, columns[bar.column], y, longest[bar.column, bar.scale], colours[series])
            y += _ROW_HEIGHT
    if footnote:
        y += _ROW_HEIGHT
        shapes.append(_text(_MARGIN, y - 4, _clipped(footnote, text_width // 6), "faint"))
    height = y + 14
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img">',
            f"<title>{escape(printable(title))}</title><style>{_STYLE}</style>",
            f'<rect class="card" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="8"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _bar(bar: Bar, x: int, y: int, longest: float, colour: str) -> Iterator[str]:
    length = max(1, round((_COLUMN_WIDTH - _LABEL_WIDTH) * bar.value / longest)) if bar.value else 0
    yield f'<rect x="{x}" y="{y + 1}" width="{length}" height="15" rx="2" fill="{colour}"/>'
    yield _text(x + length + 5, y + 13, format_number(bar.value) + "*" * bar.flagged)


def _text(x: int, y: int, text: str, style: str = "plain") -> str:
    return f'<text class="{style}" x="{x}" y="{y}">{escape(printable(text))}</text>'


def _clipped(text: str, max_chars: int) -> str:
    """Shortens text in the middle, since similar names tend to differ at an end."""
    half = (max_chars - 1) // 2
    return text if len(text) <= max_chars else f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"


def _distinct(items: Iterable[_Item]) -> list[_Item]:
    return list(dict.fromkeys(items))
