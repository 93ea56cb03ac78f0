import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.manual.pages import PAGES, ROOT, anchors, links


def resolved(page, link):
    path = unquote(urlsplit(link).path)
    return ((ROOT / page).parent / path).resolve() if path else ROOT / page


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in links(page):
        if not (parts := urlsplit(link)).scheme:
            target = resolved(page, link)
            assert target.exists() and target.is_relative_to(ROOT), link
            assert not parts.fragment or parts.fragment in anchors(target), link


def test_the_readme_leads_to_every_page():
    reached = [ROOT / "README.md"]
    for page in reached:
        targets = {resolved(page, link) for link in links(page) if not urlsplit(link).scheme}
        reached += [target for target in targets - set(reached) if target.suffix == ".md" and target.exists()]
    assert [page for page in PAGES if ROOT / page not in reached] == []


def test_nothing_asks_an_index_for_this_package():
    """Headrace is on no package index, so installing it by name would fetch somebody else's package."""
    files = [*(ROOT / page for page in PAGES), *ROOT.glob("src/**/*.py"), *ROOT.glob("examples/*.py")]
    by_name = re.compile(r"""install\W+headrace\b(?![-'])|\bheadrace\[\w+\](?! @)""")
    assert [path for path in files if by_name.search(path.read_text(encoding="utf-8"))] == []
