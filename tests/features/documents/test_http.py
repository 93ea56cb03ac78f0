"""Documents over HTTP, on the tiny Qwen2.5-VL. Each must equal its page groups, sent one by one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.features.documents.rendering import rendered
from tests.multimodal.hosts import web_host
from tests.support.pdfs import ENCRYPTION, pdf_url, write_pdf
from tests.support.server import Server, wait_until
from tests.support.vision import data_url, noise, saved

PAGES = [data_url(noise(40 + 6 * number, 33, number)) for number in range(5)]
PDF = write_pdf(["One", "Two", "Three"])
GREEDY = {"temperature": 0}
SHORT = {"max_window_tokens": 4}
ENDLESS = {"text": "Read <image>.", "image_data": PAGES, "document": {}, "rid": "doc"}
ENDLESS["sampling_params"] = {"ignore_eos": True}


@pytest.fixture(scope="module")
def host():
    with web_host() as host:
        host.pages |= {"/file.pdf": (200, {}, PDF), "/page.png": (200, {}, saved(noise(40, 33)))}
        yield host


@pytest.fixture(scope="module")
def shared_server(tiny_qwen, host):
    flags = ["--allowed-media-domains", host.name, "--limit-mm-data-per-request", '{"image": 3}']
    with Server(tiny_qwen, "--max-total-tokens", 4096, "--max-image-pixels", 1 << 20, *flags) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.assert_healthy()
    assert shared_server.http.get("/requests").json()["preparing"]["count"] == 0


def read(server, pages, document=SHORT, sampling=GREEDY, **fields):
    return server.generate(
        text="Read <image>.", image_data=pages, document=document, sampling_params=sampling, **fields
    )


def one_by_one(server, windows, lengths, sampling=GREEDY, **fields):
    return [
        server.generate(
            text=f"Read {'<image>' * len(pages)}.",
            image_data=pages,
            sampling_params=sampling | {"max_new_tokens": length},
            **fields,
        )
        for pages, length in zip(windows, lengths, strict=False)
    ]


def assert_joins(reply, parts, separator="\n\n"):
    assert reply["text"] == separator.join(part["text"] for part in parts)
    assert reply["output_ids"] == [token for part in parts for token in part["output_ids"]]
    for name in ("prompt_tokens", "completion_tokens"):
        assert reply["meta_info"][name] == sum(part["meta_info"][name] for part in parts)
    assert [window["text"] for window in reply["meta_info"]["windows"]] == [part["text"] for part in parts]


def spans(reply):
    return [(window["first_page"], window["last_page"]) for window in reply["meta_info"]["windows"]]


def test_page_groups_of_several_pages_with_a_seed_and_logprobs(server):
    sampling, options = {"temperature": 1, "sampling_seed": 7}, SHORT | {"pages_per_window": 2, "separator": "\f"}
    reply = read(server, PAGES, options, sampling, return_logprob=True, top_logprobs_num=2)
    windows = [PAGES[:2], PAGES[2:4], PAGES[4:]]
    parts = one_by_one(server, windows, [4] * 3, sampling, return_logprob=True, top_logprobs_num=2)
    assert_joins(reply, parts, "\f")
    assert spans(reply) == [(1, 2), (3, 4), (5, 5)]
    for column in ("output_token_logprobs", "output_top_logprobs"):
        assert reply["meta_info"][column] == [row for part in parts for row in part["meta_info"][column]]
    assert reply["meta_info"]["weight_versions"] == [{"version": "default", "start": 0, "end": 12}]


@pytest.mark.parametrize(("budget", "lengths"), [(10, [4, 4, 2]), (8, [4, 4]), (0, [0])])
def test_each_page_group_inherits_what_is_left(server, budget, lengths):
    reply = read(server, PAGES, sampling=GREEDY | {"max_new_tokens": budget})
    assert_joins(reply, one_by_one(server, [[page] for page in PAGES], lengths))
    assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": budget, "ignored_stop": None}


def test_a_grammar_and_a_stop_apply_to_each_page_group(server):
    sampling = GREEDY | {"regex": "[a-c]{3}!x", "stop": "!"}
    reply = read(server, PAGES[:3], {}, sampling)
    assert_joins(reply, one_by_one(server, [[page] for page in PAGES], [20] * 3, sampling))
    assert (len(reply["text"]), reply["meta_info"]["finish_reason"]) == (13, {"type": "stop", "matched": "!"})


def test_a_pdf_is_its_pages_as_rendered(server, host):
    parts = one_by_one(server, [[data_url(page)] for page in rendered(PDF, 100)], [4] * 3)
    assert len({part["text"] for part in parts}) == 3
    assert_joins(read(server, pdf_url(PDF), SHORT | {"dpi": 100}), parts)
    reply = read(server, f"{host.url}/file.pdf", SHORT | {"dpi": 100, "first_page": 2, "last_page": 9})
    assert_joins(reply, parts[1:])
    assert spans(reply) == [(2, 2), (3, 3)]


def test_text_around_a_pdf_is_skipped(server):
    wrapped = b"\xef\xbb\xbf<b>Warning</b>: headers already sent\r\n" + PDF + b"</html>"
    last = SHORT | {"first_page": 3}
    assert read(server, pdf_url(wrapped), last)["text"] == read(server, pdf_url(PDF), last)["text"]


def test_options_take_nulls_and_whole_floats_as_other_fields_do(server):
    assert spans(read(server, PAGES, {"max_window_tokens": 4.0, "first_page": 5.0, "dpi": None})) == [(5, 5)]


def test_a_stream_has_one_final_frame(server):
    whole = read(server, PAGES)
    with server.stream(text="Read <image>.", image_data=PAGES, document=SHORT, sampling_params=GREEDY) as stream:
        *earlier, last = stream
    assert (last["text"], last["meta_info"]["windows"]) == (whole["text"], whole["meta_info"]["windows"])
    for frame in earlier:  # how many there are depends on how fast they are read
        assert whole["text"].startswith(frame["text"]) and not frame["meta_info"]["finish_reason"]


def chat_body(parts, **fields):
    content = [{"type": "text", "text": "Read <image>"}, *parts, {"type": "text", "text": "please"}]
    return {"messages": [{"role": "user", "content": content}], "temperature": 0, **fields}


def image_parts(urls):
    return [{"type": "image_url", "image_url": {"url": url}} for url in urls]


@pytest.mark.parametrize("as_pdf", [True, False])
def test_chat_completions(server, as_pdf):
    route, pages = "/v1/chat/completions", list(map(data_url, rendered(PDF)))
    parts = [server.post(route, chat_body(image_parts(each), max_tokens=4)).json() for each in (pages[:2], pages[2:])]
    texts = [part["choices"][0]["message"]["content"] for part in parts]
    files = (
        [{"type": "file", "file": {"filename": "a.pdf", "file_data": pdf_url(PDF)}}] if as_pdf else image_parts(pages)
    )
    body = chat_body(files, document=SHORT | {"pages_per_window": 2})
    reply = server.post(route, body).json()
    (choice,) = reply["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("\n\n".join(texts), "length")
    assert [window["text"] for window in choice["windows"]] == texts
    assert reply["usage"]["total_tokens"] == sum(part["usage"]["total_tokens"] for part in parts)
    with server.stream(route, **body) as stream:
        chunks = [chunk["choices"][0] for chunk in stream]
    assert "".join(chunk["delta"].get("content", "") for chunk in chunks) == "\n\n".join(texts)
    assert [chunk["finish_reason"] for chunk in chunks if chunk["finish_reason"]] == ["length"]


def lists_by_rid(server):
    overview = server.http.get("/requests", params={"rid": "doc"}).json()
    return {
        each["rid"]: each["list"] for kind in [*overview["lists"], overview["preparing"]] for each in kind["requests"]
    }


def freeze(server, mode="in_place"):
    """Pauses the server with the first page group running and the second parked."""
    wait_until(lambda: lists_by_rid(server).get("doc_page2") == "parked")
    server.post("/pause_generation", {"mode": mode})


@pytest.mark.parametrize("rid", ["doc", "doc_page1", "doc_page2", "doc_page3"])
def test_aborting_any_part_ends_the_document_with_what_it_has(server, rid):
    with server.stream(**ENDLESS) as stream:
        first = next(stream)
        freeze(server)
        assert lists_by_rid(server) == {"doc_page1": "decoding", "doc_page2": "parked", "doc_page3": "preparing"}
        pressure = server.metrics()("scheduler_queue_pressure", reason="deferred")
        assert pressure == 1 / server.load()["max_running_requests"]
        server.post("/abort_request", {"rid": rid})
        *_, last = stream
    server.post("/continue_generation", {})
    assert last["meta_info"]["finish_reason"]["type"] == "abort" and last["text"].startswith(first["text"])
    assert [window["finish_reason"] for window in last["meta_info"]["windows"]] == ["abort"]


def test_a_disconnect_ends_every_page_group(server):
    with server.stream(**ENDLESS) as stream:
        next(stream)
        freeze(server)
    wait_until(lambda: not lists_by_rid(server))
    server.post("/continue_generation", {})


def test_a_flush_while_paused_answers_503(server):
    with ThreadPoolExecutor() as pool:
        response = pool.submit(server.post, "/generate", ENDLESS)
        freeze(server, "retract")
        assert server.http.post("/flush_cache").status_code == 200
        server.post("/continue_generation", {})
        assert (response.result().status_code, "flushed" in response.result().text) == (503, True)


def test_an_abort_that_overtakes_its_document_ends_it(server):
    server.post("/abort_request", {"rid": "early"})
    meta = read(server, PAGES, rid="early")["meta_info"]
    assert (meta["finish_reason"]["type"], meta["windows"]) == ("abort", [])


def test_a_page_that_fails_late_lets_those_before_it_finish(server, host):
    pages = [PAGES[1], f"{host.url}/page.png", data_url(saved(noise(40, 33))[:-200]), PAGES[2]]
    with server.stream(text="Read <image>.", image_data=pages, document=SHORT, sampling_params=GREEDY) as stream:
        *_, last = stream
    reason = last["meta_info"]["finish_reason"]
    assert reason["message"].startswith("The document stopped at page 3: Page 3 of `image_data` is damaged")
    assert (reason["status_code"], last["text"]) == (400, read(server, [PAGES[1], PAGES[0]])["text"])


def test_a_late_page_on_an_unlisted_host_is_refused_at_once(server):
    with web_host() as unlisted:
        response = server.post("/generate", ENDLESS | {"image_data": [*PAGES, f"{unlisted.url}/page.png"]})
    assert (response.status_code, "--allowed-media-domains lacks" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"image_data": pdf_url(PDF[:200])}, "The PDF in `image_data` is damaged"),
        ({"image_data": pdf_url(write_pdf([]))}, "has no pages"),
        ({"image_data": pdf_url(PDF.replace(b"/Count 3", b"/Count 4"))}, "is damaged at page 4"),
        ({"image_data": pdf_url(write_pdf(["a"], trailer=ENCRYPTION))}, "is encrypted"),
        ({"image_data": pdf_url(write_pdf([""] * 1001))}, "1001 pages, but the limit is 1000"),
        ({"image_data": pdf_url(write_pdf(["a"], (14400, 14400)))}, "Lower `document.dpi`"),
        ({"image_data": pdf_url(PDF), "document": None}, "is a PDF, which must be the only file"),
        ({"image_data": [PAGES[0], pdf_url(PDF)]}, "Page 2 of `image_data` is a PDF"),
        ({"image_data": data_url(b"II*\0 and no more")}, "The TIFF in `image_data` is damaged"),
        ({"image_data": data_url(saved(noise(9, 9).resize((1025, 1024)), "TIFF"))}, "of the TIFF has 1049600 pixels"),
        ({"image_data": "./file.pdf"}, "Local paths are never read"),
        ({"image_data": [*PAGES, "AAAA"]}, "Page 6 of `image_data` is not a JPEG"),
        ({"image_data": PAGES[:1] * 1001}, "1001 pages, but the limit is 1000"),
        ({"image_data": None}, "needs a PDF or images"),
        ({"document": {"first_page": 6}}, "the last page is 5"),
        ({"document": {"pages_per_window": 4}}, "4 pages in a window, but the limit is 3"),
        ({"document": {"dpi": 0}}, "`document.dpi` is invalid"),
        ({"document": {"overlap": 1}}, "unknown field `overlap`"),
        ({"text": "No place"}, "`text` has 0 of the token <image>"),
        ({"text": "<image>" + " word" * 5000}, "maximum context length"),
        ({"text": ["<image>"] * 5}, "a batch of prompts"),
        ({"text": None, "input_ids": [5]}, "`input_ids`"),
        ({"sampling_params": {"n": 2}}, "`n` above 1"),
        ({"sampling_params": {"regex": "(?=a)"}}, "regex"),
        ({"session_params": {"id": "a"}}, "`session_params`"),
        ({"return_logprob": True, "logprob_start_len": 0}, "`logprob_start_len`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_document_gets_400_before_its_stream_starts(server, fields, problem):
    response = server.post("/generate", ENDLESS | {"stream": True} | fields)
    assert (response.status_code, problem in response.text) == (400, True), response.text[:300]


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (chat_body([{"type": "file", "file": {"file_data": pdf_url(PDF)}}]), "only chat completions with `document`"),
        (chat_body([{"type": "file", "file": {"file_id": "a"}}], document={}), "needs `file_data`"),
        (chat_body([], document={}), "needs a PDF or images in `messages`"),
        ({"messages": chat_body(image_parts(PAGES))["messages"] * 2, "document": {}}, "in one message"),
        (
            chat_body(image_parts(PAGES), document={}, tools=[{"type": "function", "function": {"name": "f"}}]),
            "`tools`",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_gets_400(server, body, problem):
    response = server.post("/v1/chat/completions", body)
    assert (response.status_code, problem in response.text) == (400, True), response.text[:300]


def test_the_schema_describes_the_options(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["DocumentOptions"]["properties"]["dpi"]["maximum"] == 600
    assert all("document" in schemas[name]["properties"] for name in ("GenerateRequest", "ChatRequest"))
