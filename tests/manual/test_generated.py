"""The text that `make docs` writes."""

import pytest

from tools.docs.pages import stale_pages

START, END = "<!-- generated: tool-parsers -->\n", "<!-- end generated -->\n"


def test_no_page_is_stale():
    assert [path.name for path in stale_pages()] == [], "run `make docs`"


def test_only_the_text_between_markers_is_replaced(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"Before\n{START}`old`\n{END}Between\n{START}{END}After\n")
    text = stale_pages(tmp_path)[page]
    parsers = text.splitlines(keepends=True)[2]
    assert "`hermes`" in parsers
    assert text == f"Before\n{START}{parsers}{END}Between\n{START}{parsers}{END}After\n"
    page.write_text(text)
    assert list(stale_pages(tmp_path)) == [tmp_path / "docs/flags.md"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (START.replace("tool", "tol") + END, "no generated list is named 'tol-parsers'"),
        (f"{START}Prose\n{START}{END}", "needs a"),
        (START.replace(": ", ":") + END, "needs a"),
        (END, "needs a"),
    ],
)
def test_a_wrong_marker_is_refused(tmp_path, text, complaint):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(ValueError, match=f"page.md: .*{complaint}"):
        stale_pages(tmp_path)
