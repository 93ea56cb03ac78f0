"""Every protocol reaches the same prompt, on one server of the tiny Qwen2.5-VL."""

import base64

import grpc
import numpy as np
import pytest
from smg_grpc_proto.generated import common_pb2 as common

from tests.api.grpc.worker import Worker, ends_with
from tests.multimodal.hosts import web_host
from tests.support import vision
from tests.support.vision import PLACEHOLDER, data_url, noise, saved

IMAGE = noise(50, 33)
FILE = saved(IMAGE)
PROMPT = "<|im_start|>user\nSee<global-img><image><global-img>Well?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def host():
    with web_host() as host:
        host.pages["/image.png"] = (200, {}, FILE)
        yield host


@pytest.fixture(scope="module")
def shared_server(tiny_qwen, host):
    flags = ["--allowed-media-domains", host.name, "--limit-mm-data-per-request", '{"image": 3}']
    with Worker(tiny_qwen, "--max-total-tokens", 4096, *flags) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.assert_healthy()


@pytest.fixture(scope="module")
def expected(shared_server):
    sampling = {"temperature": 0, "max_new_tokens": 4}
    return shared_server.generate(
        text=PROMPT, image_data=data_url(FILE), sampling_params=sampling, return_prompt_token_ids=True
    )


def text(words):
    return {"type": "text", "text": words}


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def post(server, route, **body):
    return server.post(route, {"temperature": 0, "max_tokens": 4, **body})


def chat(server, *parts, **body):
    return post(server, "/v1/chat/completions", messages=[{"role": "user", "content": list(parts)}], **body)


def test_chat_completions(server, host, expected):
    for url in data_url(FILE), f"{host.url}/image.png":
        reply = chat(server, text("See"), image_url(url), text("Well?"), return_token_ids=True).json()
        assert reply["choices"][0]["message"]["content"] == expected["text"]
        assert reply["choices"][0]["prompt_token_ids"] == expected["prompt_token_ids"]
    assert server.http.get("/model_info").json()["has_image_understanding"]


def test_a_follow_up_response_keeps_the_earlier_images(server, expected):
    content = [
        {"type": "input_text", "text": "See"},
        {"type": "input_image", "image_url": data_url(FILE)},
        text("Well?"),
    ]
    first = post(server, "/v1/responses", input=[{"role": "user", "content": content}]).json()
    assert first["output"][0]["content"][0]["text"] == expected["text"]
    usage = post(server, "/v1/responses", input="And?", previous_response_id=first["id"]).json()["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"] - 16


def test_anthropic_messages(server, host, expected):
    inline = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()}
    for source in inline, {"type": "url", "url": f"{host.url}/image.png"}:
        messages = [{"role": "user", "content": [text("See"), {"type": "image", "source": source}, text("Well?")]}]
        assert post(server, "/v1/messages", messages=messages).json()["content"][0]["text"] == expected["text"]
        counted = post(server, "/v1/messages/count_tokens", messages=messages).json()
        assert counted["input_tokens"] == len(expected["prompt_token_ids"])


def test_a_tool_may_answer_with_an_image(server, expected):
    def tokens(*content):
        call = {"type": "tool_use", "id": "a", "name": "screenshot", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": list(content)}
        turns = [("user", "Look"), ("assistant", [call]), ("user", [result])]
        reply = post(server, "/v1/messages", messages=[{"role": role, "content": each} for role, each in turns]).json()
        return reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"]

    image = {"type": "image", "source": {"type": "url", "url": data_url(FILE)}}
    assert tokens(text("a"), image) - tokens(text("a")) == expected["prompt_token_ids"].count(PLACEHOLDER) + 2


def test_a_text_that_spells_the_placeholder_takes_no_image(server, expected):
    reply = chat(server, text("<image>"), image_url(data_url(FILE)), text("<image>"), return_token_ids=True).json()
    ids, count = reply["choices"][0]["prompt_token_ids"], expected["prompt_token_ids"].count(PLACEHOLDER)
    marks = "".join("x" if token == PLACEHOLDER else " " for token in ids)
    assert list(map(len, marks.split())) == [count]


def test_refusals_name_the_image(server, host, tmp_path):
    (path := tmp_path / "image.png").write_bytes(FILE)
    good = image_url(data_url(FILE))
    with web_host() as unlisted_host:
        causes = {
            str(path): "Local paths are never read",
            path.as_uri(): "Local paths are never read",
            f"{unlisted_host.url}/image.png": "--allowed-media-domains",
            f"{host.url}/missing": "status 404",
            data_url(FILE[:-100]): "is damaged",
            "": "is not a JPEG",
        }
        for url, cause in causes.items():
            reply = chat(server, good, image_url(url))
            assert reply.status_code == 400 and "Image 2 of `messages`" in reply.text and cause in reply.text
        assert unlisted_host.asked == []
    others = {
        "limit is 3": chat(server, *[good] * 4),
        "only text and image_url": chat(server, {"type": "input_audio"}),
        "must be a string": chat(server, {"type": "image_url", "image_url": {}}),
        "invalid Unicode": chat(server, text("\ud800"), good),
        "Image 1 of `image_data` must be": server.post("/generate", {"text": "<image>", "image_data": [[{"a": 1}]]}),
        "`image_data` asks": post(server, "/v1/completions", prompt="<image>", image_data=data_url(FILE)),
    }
    for cause, reply in others.items():
        assert reply.status_code == 400 and cause in reply.text, reply.text


def test_grpc_takes_files_or_a_gateways_pixel_values(server, host, tokenizer, expected):
    def tensor(values):
        return {"data": values.tobytes(), "shape": values.shape, "dtype": values.dtype.name}

    def prepared(values, grid):
        return {"pixel_values": tensor(values), "model_specific_tensors": {"image_grid_thw": tensor(grid)}}

    ids, inputs = expected["prompt_token_ids"], vision.qwen_inputs(tokenizer, PROMPT, [IMAGE])
    values, grid = inputs["pixel_values"].numpy(), inputs["image_grid_thw"].numpy()
    for images in {"image_data": [FILE]}, {"image_urls": [f"{host.url}/image.png"]}, prepared(values, grid):
        reply = server.complete(ids, mm_inputs=images)
        assert (list(reply.output_ids), reply.cached_tokens) == (expected["output_ids"], (len(ids) - 1) // 16 * 16)
    wrong = [
        (values * 1.1, grid),
        (values * np.nan, grid),
        (values[:, 1:], grid),
        (values, grid * 2),
        (values, grid * 0),
    ]
    for images in {"video_data": [b"a"]}, *(prepared(*each) for each in wrong):
        with ends_with(grpc.StatusCode.INVALID_ARGUMENT, "`mm_inputs`"):
            server.complete(ids, mm_inputs=images)


def test_kv_events_show_placeholders_and_tell_images_apart(server):
    server.post("/flush_cache", {})
    for seed in range(2):
        server.generate(text="<image>", image_data=data_url(noise(30, 30, seed)), sampling_params={"max_new_tokens": 1})
    batches = server.stub.SubscribeKvEvents(common.SubscribeKvEventsRequest())
    blocks = [block for event in next(batches).events for block in event.stored.blocks]
    batches.cancel()
    assert [list(block.token_ids) for block in blocks] == [[PLACEHOLDER] * 16] * 2
    assert blocks[0].block_hash != blocks[1].block_hash
