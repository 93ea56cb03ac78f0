"""Finds the generated text in the manual, and compares it with what the code gives now."""

import re
from pathlib import Path
from typing import Final

from tools.docs.flags import flags_page
from tools.docs.lists import LISTS

ROOT: Final = Path(__file__).parents[2]

_START: Final = "<!-- generated"
_END: Final = "<!-- end generated -->"
_BLOCK: Final = re.compile(rf"^({_START}: ([\w-]+) -->\n)(?:(?!{_START}).)*?^{_END}$", re.MULTILINE | re.DOTALL)


def stale_pages(root: Path = ROOT) -> dict[Path, str]:
    """Returns the new text of each page that is out of date."""
    flags_path = root / "docs/flags.md"
    stale = {}
    for path in sorted({*root.glob("*.md"), *root.glob("docs/*.md"), flags_path}):
        old = path.read_text(encoding="utf-8") if path.exists() else ""
        new = flags_page() if path == flags_path else _fill_blocks(old, path.name)
        if new != old:
            stale[path] = new
    return stale


def _fill_blocks(text: str, page: str) -> str:
    def fill(block: re.Match[str]) -> str:
        start, name = block.groups()
        if name not in LISTS:
            raise ValueError(f"{page}: no generated list is named {name!r} (known: {', '.join(LISTS)})")
        return f"{start}{LISTS[name]()}\n{_END}"

    filled, blocks = _BLOCK.subn(fill, text)
    if not blocks == text.count(_START) == text.count(_END):
        raise ValueError(f"{page}: each `{_START}: NAME -->` needs a `{_END}`, and each marker a line of its own")
    return filled
