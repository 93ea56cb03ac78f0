"""The page's files, without a browser. `tests/browser` runs them in one."""

import re
from pathlib import Path

import pytest

from headrace.api.http.routes.status import page
from headrace.core.list_kind import ListKind

pytestmark = pytest.mark.anyio

SOURCES = {file.name: file.read_text() for file in Path(page.__file__).with_name("assets").iterdir()}
SCRIPTS = "\n".join(source for name, source in SOURCES.items() if name.endswith(".js"))


async def test_the_page_reaches_every_file_and_each_is_served_with_no_key(connect):
    http, _ = connect(api_key="user")
    types, wanted = {}, {"index.html"}
    while wanted:
        name = wanted.pop()
        response = await http.get("/" if name == "index.html" else f"/status/{name}")
        assert (response.status_code, response.text) == (200, SOURCES[name])
        types[name] = response.headers["content-type"].partition(";")[0]
        wanted |= set(re.findall(r'(?:href="status/|src="status/|from "\./)([^"]+)"', response.text)) - set(types)
    assert set(types) == set(SOURCES)
    assert [types[name] for name in ("index.html", "main.js", "theme.css", "icon.svg")] == [
        "text/html",
        "text/javascript",
        "text/css",
        "image/svg+xml",
    ]


async def test_the_policy_allows_only_the_server_s_own_files(connect):
    http, _ = connect()
    header = (await http.get("/")).headers["content-security-policy"]
    policy = dict(rule.split(" ", 1) for rule in header.split("; "))
    assert policy.pop("require-trusted-types-for") == "'script'"
    assert policy["default-src"] == policy["frame-ancestors"] == policy["form-action"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'"}


@pytest.mark.parametrize("name", ["absent.js", "page.py", "..%2Fpage.py", "%2e%2e", "main.js%00"])
async def test_no_other_file_is_served(connect, name):
    http, _ = connect()
    assert (await http.get(f"/status/{name}")).status_code == 404


def test_no_file_names_another_host_or_reads_text_as_html():
    for name, source in SOURCES.items():
        assert not re.search(r"https?://(?!www\.w3\.org/2000/svg)", source), name
    assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|\beval\(", SCRIPTS)


def test_the_scripts_name_no_list():
    assert [kind.value for kind in ListKind if f'"{kind.value}"' in SCRIPTS] == []


def test_every_element_that_a_script_looks_up_exists():
    wanted = set(re.findall(r'byId\("([\w-]+)"\)', SCRIPTS))
    assert wanted and wanted <= set(re.findall(r' id="([\w-]+)"', SOURCES["index.html"]))
