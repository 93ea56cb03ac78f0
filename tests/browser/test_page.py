import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from headrace.core.list_kind import ListKind
from tests.support.server import Server

pytestmark = pytest.mark.browser

MARKUP = '<img src=x onerror="alert(1)"> &amp; ?a=1#b \u202e'
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}


def row(page, rid, table="#live"):
    return page.locator(f"{table} button.row").filter(has=page.get_by_text(rid, exact=True))


def after_updates(page, count=2):
    """Waits for further polls. The last has only been sent, so the replies to the others are on the page."""
    for _ in range(count):
        page.wait_for_event("request", lambda request: "/requests?" in request.url)


def edit_overview(page, edit):
    def answer(route):
        overview = route.fetch().json()
        edit(overview)
        route.fulfill(json=overview)

    page.route("**/requests?*", answer)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


@contextmanager
def load(server, clients):
    def client():
        while not done.is_set():
            server.generate(text="A private prompt", sampling_params={"max_new_tokens": 200, "ignore_eos": True})

    done = threading.Event()
    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(client) for _ in range(clients)]
        try:
            yield
        finally:
            done.set()
    for each in running:
        each.result()


def test_a_busy_server_shows_its_lists_charts_and_timelines_but_no_prompt(server, visit, expect):
    with load(server, clients=12):
        page = visit(server)
        expect(page.locator("#state")).to_have_text("Serving")
        expect(page.locator("#reason")).to_contain_text("has waited")
        for name in ("waiting", "decoding"):
            expect(page.locator(".list").filter(has=page.get_by_text(name, exact=True))).to_be_visible()
        expect(page.locator("#recent .bar").first).to_have_attribute("title", re.compile("waiting .*decoding"))
        for figure in page.locator(".chart b").all():
            expect(figure).to_have_text(re.compile("[1-9]"))
        expect(page.locator("#facts")).to_contain_text("Weightsdefault")
        assert "private" not in page.content()
    expect(page.locator("#state")).to_have_text("Idle")


def test_every_empty_list_is_only_named_in_the_footer(server, visit, expect):
    page = visit(server)
    expect(page.locator("#other-lists li")).to_have_text(["preparing", *(kind.value for kind in ListKind)])
    expect(page.locator(".list:visible")).to_have_count(0)


def test_a_list_that_the_page_has_never_heard_of_is_shown(server, park, visit, expect):
    def add_list(overview):
        (waiting,) = (each for each in overview["lists"] if each["count"])
        request = waiting["requests"][0] | {"rid": "new", "waits_for": "the tide"}
        overview["lists"].append(waiting | {"name": "moored", "load": "tidal", "count": 7, "requests": [request]})

    park(server, "a")
    page = visit(server, lambda page: edit_overview(page, add_list))
    expect(page.get_by_role("heading", name="moored 7 1 shown")).to_be_visible()
    expect(row(page, "new")).to_contain_text("the tide")


def test_the_keyboard_alone_aborts_one_request(server, park, visit, expect):
    first, second = park(server, "job"), park(server, "job2")
    page = visit(server)
    expect(page.locator("#state")).to_have_text("Paused")
    for _ in range(4):
        page.keyboard.press("Tab")
    after_updates(page)
    expect(row(page, "job")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#details-state")).to_contain_text("It has been in waiting")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#details-state")).to_contain_text("It was aborted")
    expect(page.locator("#abort")).to_be_disabled()
    assert first.result()["meta_info"]["finish_reason"]["type"] == "abort" and not second.done()
    page.keyboard.press("Escape")
    expect(row(page, "job")).to_be_focused()


@pytest.mark.parametrize("use", ["hover", "focus"])
def test_a_row_in_use_keeps_its_place_and_its_request(server, park, visit, expect, use):
    def add_list_above(overview):
        (waiting,) = (each for each in overview["lists"] if each["name"] == "waiting")
        overview["preparing"] |= {"count": 1, "requests": [waiting["requests"][0] | {"rid": "above"}]}

    for rid in "abc":
        park(server, rid)
    page = visit(server)
    getattr(row(page, "b"), use)()
    place = row(page, "b").bounding_box()
    for rid in "ab":
        server.post("/abort_request", {"rid": rid})
    for rid in "de":
        park(server, rid)
    edit_overview(page, add_list_above)
    expect(page.locator("#other-lists")).to_contain_text("preparing 1")
    expect(page.locator("#live .rid")).to_have_text(["d", "b", "c", "e"])
    expect(row(page, "b")).to_contain_text("has moved on")
    assert row(page, "b").bounding_box() == place
    page.get_by_label("Message").click()
    expect(page.locator("#live .rid")).to_have_text(["above", "c", "d", "e"])


def test_a_finished_row_under_the_lists_keeps_its_place_too(server, park, visit, expect):
    server.generate(text="Hello", rid="done")
    page = visit(server, viewport={"width": 900, "height": 2000})
    row(page, "done", "#recent").hover()
    place = row(page, "done", "#recent").bounding_box()
    for rid in "abcde":
        park(server, rid)
    server.post("/abort_request", {"rid": "a"})
    expect(page.locator("#other-lists")).to_contain_text("waiting 4")
    assert row(page, "done", "#recent").bounding_box() == place


def test_a_finished_request_s_details_never_abort_a_later_request_with_its_id(server, park, visit, expect):
    server.generate(text="Hello", rid="twice")
    park(server, "twice")
    page = visit(server)
    row(page, "twice", "#recent").click()
    expect(page.locator("#details-state")).to_contain_text("It finished")
    expect(page.locator("#abort")).to_be_disabled()


def test_a_request_is_found_beyond_the_rows_that_are_shown(server, park, visit, expect):
    for index in range(12):
        park(server, f"r{index}")
    page = visit(server)
    expect(page.get_by_role("heading", name="waiting 12 10 shown")).to_be_visible()
    page.get_by_role("searchbox").fill("r11")
    expect(page.locator("#live .rid")).to_have_text(["r11"])


def test_users_text_stays_text(server, park, visit, expect):
    def refuse(route):
        route.fulfill(status=400, json={"error": {"message": MARKUP}})

    def answer(route):
        chunk = json.dumps({"choices": [{"delta": {"content": MARKUP}}]})
        route.fulfill(body=f"data: {chunk}\n\n", content_type="text/event-stream")

    park(server, MARKUP)
    page = visit(server, lambda page: edit_overview(page, lambda overview: overview.update(weight_version=MARKUP)))
    expect(page.locator("#facts")).to_contain_text(MARKUP)
    for reply, place in (refuse, ".answer .error"), (answer, ".said"):
        page.route("**/chat/completions", reply)
        say(page, MARKUP)
        expect(page.locator(place).last).to_have_text(MARKUP)
        expect(page.locator("#send")).to_have_text("Send")
    expect(page.locator(".answer .error").last).to_contain_text("closed before the answer ended")
    row(page, MARKUP).click()
    expect(page.locator("#details-rid")).to_have_text(MARKUP)
    expect(page.locator("#details-state")).to_contain_text("It has been in waiting")
    assert page.locator("img").count() == 1


def test_the_chat_streams_remembers_and_reports_its_timings(server, visit, expect):
    page = visit(server)
    for turn in (1, 2):
        say(page, "Tell me all that you know about rivers, weirs, sluices and the mills that they drive.")
        expect(page.locator(".answer footer")).to_have_count(turn)
    expect(page.locator(".said").last).not_to_be_empty()
    report = r"Queue[\d.]+ m?sFirst token[\d.]+ m?sTokens/s[\d,]+Cached[1-9]\d+ of \d+"
    expect(page.locator(".answer footer").last).to_contain_text(re.compile(report))
    expect(page.get_by_label("Message")).to_be_focused()
    page.get_by_role("button", name="Timeline").last.click()
    expect(page.locator("#details-timeline")).to_contain_text("decoding")


def test_stopping_the_chat_ends_its_request(server, park, visit, expect):
    park(server, "other")
    page = visit(server)
    say(page, "Hello")
    expect(page.locator("#live .rid")).to_have_text(["other", re.compile("chat-")])
    page.get_by_role("button", name="Stop", exact=True).click()
    expect(page.locator(".answer")).to_have_text("Stopped.")
    expect(page.locator("#live .rid")).to_have_text(["other"])


@pytest.fixture
def keyed_server(tiny_model):
    with Server(tiny_model, "--api-key", "secret-é", "--admin-api-key", "secret-admin") as server:
        server.http.headers = {"authorization": "Bearer secret-é".encode(), "x-api-key": b"secret-admin"}
        yield server


def test_the_page_asks_for_each_key_when_it_needs_it(keyed_server, park, visit, expect):
    def enter(label, key):
        page.get_by_label(label).fill(key)
        page.keyboard.press("Enter")

    reply = park(keyed_server, "guarded")
    page = visit(keyed_server)
    expect(page.locator("#keys-reason")).to_contain_text("This server needs a key.")
    enter("Admin key", "secret-é")
    expect(page.locator("#keys-reason")).to_contain_text("The server refused these keys.")
    assert "guarded" not in page.content()
    enter("Admin key", "secret-admin")
    expect(row(page, "guarded")).to_be_visible()
    page.reload()
    row(page, "guarded").click()
    page.locator("#abort").click()
    expect(page.locator("#details-state")).to_contain_text("It was aborted")
    assert reply.result()["meta_info"]["finish_reason"]["type"] == "abort"
    page.keyboard.press("Escape")
    say(page, "Hello")
    expect(page.locator("#keys-reason")).to_have_text("Chatting needs the API key.")
    enter("API key", "secret-é")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#live .rid")).to_have_text([re.compile("chat-")])
    page.get_by_role("button", name="Stop", exact=True).click()


def test_the_page_says_when_the_server_is_gone_and_follows_the_next_one(tiny_model, visit, expect):
    with Server(tiny_model) as server:
        page = visit(server)
        expect(page.locator("#state")).to_have_text("Idle")
    expect(page.locator("#state")).to_have_text("Unreachable")
    expect(page.locator("#reason")).to_contain_text("What you see is from")
    with Server(tiny_model, "--is-embedding", "--port", server.url.rpartition(":")[2]):
        expect(page.locator("#state")).to_have_text("Idle")
        expect(page.locator("#chat-note")).to_contain_text("embedding model")
        expect(page.get_by_label("Message")).to_be_hidden()


def test_in_grpc_mode_the_page_monitors_and_offers_no_chat(tiny_model, visit, expect):
    with Server(tiny_model, "--grpc-mode", "--grpc-http-sidecar-port", 0) as server:
        page = visit(server)
        expect(page.locator("#state")).to_have_text("Idle")
        expect(page.locator("#chat-note")).to_contain_text("only over gRPC")


def test_a_hidden_or_frozen_page_asks_for_nothing(server, visit, expect):
    def hide(hidden):
        page.evaluate(
            """(value) => {
                Object.defineProperty(document, "hidden", { value, configurable: true });
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            hidden,
        )

    page = visit(server, lambda page: page.clock.install())
    expect(page.locator("#state")).to_have_text("Idle")
    page.evaluate("() => { const real = fetch; window.calls = 0; window.fetch = (...all) => (calls++, real(...all)); }")
    for quieten in (hide, lambda _: page.get_by_role("button", name="Freeze").click()):
        quieten(True)
        calls = page.evaluate("calls")
        page.clock.run_for(60_000)
        assert page.evaluate("calls") == calls
        quieten(False)
        assert page.evaluate("calls") > calls


def test_a_phone_shows_everything_without_scrolling_sideways(server, park, visit, expect):
    rid = "x" * 1000
    reply = park(server, rid)
    page = visit(server, **PHONE)
    row(page, rid).tap()
    for scroller in ("html", "#details"):
        assert page.locator(scroller).evaluate("(node) => node.scrollWidth") <= PHONE["viewport"]["width"]
    page.locator("#abort").tap()
    assert reply.result()["meta_info"]["finish_reason"]["type"] == "abort"


@pytest.mark.parametrize(("scheme", "dark"), [("light", False), ("dark", True)])
def test_the_page_follows_the_colour_scheme(server, visit, scheme, dark):
    page = visit(server, color_scheme=scheme)
    style = [page.evaluate(f"getComputedStyle(document.body).{name}") for name in ("color", "backgroundColor")]
    ink, paper = (sum(map(int, re.findall(r"\d+", colour))) for colour in style)
    assert (ink > paper) == dark
