"""The fields that Unlimited-OCR's publisher sends to SGLang: a no-repeat n-gram processor, and an image mode."""

import pytest

from headrace import Engine, RequestError
from headrace.service.protocol.generate_request import GenerateRequest
from tests.support.repeats import PICKLED, processor
from tests.support.server import Server
from tests.support.vision import data_url, noise

IMAGE = data_url(noise(90, 64))
BAN = {"ngram_size": 3, "window_size": 12}
# Output that is biased towards four tokens has to repeat itself.
LOOPING = {"temperature": 0, "logit_bias": dict.fromkeys(["700", "701", "702", "703"], 50)}
SAMPLING = LOOPING | {"max_new_tokens": 40}
BODY = {"text": "<|im_start|><image>Parse.", "image_data": IMAGE, "sampling_params": SAMPLING}
BANNING = BODY | {"custom_logit_processor": processor(), "sampling_params": SAMPLING | {"custom_params": BAN}}
CHAT = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Parse."}]}], "max_tokens": 40} | LOOPING
CHAT["messages"][0]["content"].append({"type": "image_url", "image_url": {"url": IMAGE}})


@pytest.fixture(scope="module")
def server(tiny_ocr):
    with Server(tiny_ocr, "--max-total-tokens", 4096, "--enable-custom-logit-processor", "--log-requests") as server:
        yield server
        server.assert_healthy()


@pytest.fixture(scope="module")
def untiled(tiny_ocr):
    flags = {"mm_process_config": {"image": {"crop_to_patches": False}}, "speculative_algorithm": "NGRAM"}
    with Engine(model_path=str(tiny_ocr), max_total_tokens=4096, **flags) as engine:
        yield engine


def repeated(tokens):
    """Returns the tokens that end a 3-gram which also occurs in the 12 tokens before them."""
    triples = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return {triple[-1] for at, triple in enumerate(triples) if triple in triples[max(at - 10, 0) : at]}


def with_params(**params):
    return BANNING | {"sampling_params": SAMPLING | {"custom_params": params}}


def test_the_ban_stops_a_loop_and_changes_nothing_before_it(server):
    free, banned = server.generate(**BODY)["output_ids"], server.generate(**BANNING)["output_ids"]
    first = next(at for at in range(40) if repeated(free[: at + 1]))
    assert banned[:first] == free[:first] and not repeated(banned)
    exempt = server.generate(**with_params(**BAN, whitelist_token_ids=[700, 701, 702, 703]))
    assert exempt["output_ids"] == server.generate(**with_params(ngram_size=0, window_size=0))["output_ids"] == free


def test_the_ban_is_the_same_in_a_chat_a_batch_and_a_document(server):
    free, banned = server.generate(**BODY)["text"], server.generate(**BANNING)["text"]
    newer = processor(PICKLED.replace(b"\x80\x04", b"\x80\x05"))
    reply = server.post("/v1/chat/completions", CHAT | {"custom_logit_processor": newer, "custom_params": BAN}).json()
    assert reply["choices"][0]["message"]["content"] == banned
    batch = server.generate(**BANNING | {"text": [BODY["text"]] * 2, "custom_logit_processor": [None, processor()]})
    assert [reply["text"] for reply in batch] == [free, banned]
    document = {"image_data": [IMAGE] * 2, "document": {"max_window_tokens": 40}}
    sampling = {"sampling_params": LOOPING | {"custom_params": BAN}}
    assert server.generate(**BANNING | document | sampling)["text"] == f"{banned}\n\n{banned}"


def test_a_thinking_budget_leaves_the_other_custom_params():
    (prompt,) = GenerateRequest(**BANNING, max_thinking_tokens=5).to_call().prompts
    assert prompt.sampling["custom_params"] == BAN | {"thinking_budget": 5}


def test_a_grammar_wins_over_the_ban(server):
    sampling = {"regex": "1{9}", "custom_params": {"ngram_size": 1, "window_size": 99}}
    assert server.generate(**BANNING | {"sampling_params": sampling})["text"] == "1" * 9


def test_a_mode_is_what_a_server_with_that_setting_gives(server, untiled):
    """The `untiled` engine also uses speculative decoding, which must change nothing."""
    options = {"image_data": IMAGE, "custom_logit_processor": processor()}
    expected = untiled.generate(BODY["text"], BANNING["sampling_params"], **options)
    default, base = server.generate(**BANNING), {"images_config": {"image_mode": "Base"}}
    assert default["meta_info"]["prompt_tokens"] > expected["meta_info"]["prompt_tokens"]
    assert server.generate(**BANNING, images_config={"image_mode": "gundam"})["text"] == default["text"]
    for document in (None, {}):
        assert server.generate(**BANNING | base, document=document)["text"] == expected["text"] != default["text"]
    usage = server.post("/v1/chat/completions", CHAT | base).json()["usage"]
    assert usage["prompt_tokens"] == expected["meta_info"]["prompt_tokens"]
    with pytest.raises(RequestError, match="'gundam', but this server has only base"):
        untiled.generate(BODY["text"], image_data=IMAGE, images_config={"image_mode": "gundam"})


@pytest.mark.parametrize(
    ("route", "body", "problem"),
    [
        *(
            ("/generate", BANNING | {"custom_logit_processor": other}, "runs no client's code")
            for other in [
                processor(PICKLED.replace(b"OCRNo", b"OCRDo")),
                processor(PICKLED[:-9]),
                processor(b"cbuiltins\nprint\n(tR."),
                processor(PICKLED * 9),
                '{"callable": "zz"}',
                "[" * 1000,
            ]
        ),
        ("/generate", with_params(), "ngram_size"),
        ("/generate", with_params(ngram_size=129, window_size=200), "`custom_params.ngram_size`"),
        ("/generate", with_params(ngram_size=35, window_size=4097), "`custom_params.window_size`"),
        ("/generate", with_params(**BAN, whitelist_token_ids=[10**6]), "whitelist_token_ids"),
        ("/generate", with_params(**BAN, max_page_tokens=9), "max_page_tokens"),
        ("/generate", BODY | {"images_config": {"image_mode": "tiny"}}, "has only gundam and base"),
        ("/v1/chat/completions", CHAT | {"images_config": {"crop_mode": True}}, "crop_mode"),
        ("/tokenize", CHAT | {"images_config": {"image_mode": "tiny"}}, "has only gundam and base"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_refused_by_name(server, route, body, problem):
    response = server.post(route, body)
    assert (response.status_code, problem in response.text) == (400, True), response.text[:300]


def test_tokenize_counts_an_image_in_the_mode_that_a_chat_would_use(server):
    counts = []
    for mode in ("base", "gundam"):
        body = CHAT | {"images_config": {"image_mode": mode}, "max_tokens": 1}
        counts.append(server.post("/tokenize", body).json()["count"])
        assert counts[-1] == server.post("/v1/chat/completions", body).json()["usage"]["prompt_tokens"]
    assert counts[0] != counts[1]
