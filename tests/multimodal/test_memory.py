"""Limits are checked, and memory is reserved, before any pixel is decoded."""

import asyncio
import threading

import pytest

from headrace import Engine
from headrace.core.errors import RequestError
from headrace.multimodal.files import ImageFile
from headrace.service.inputs import image_inputs
from headrace.service.inputs.image_memory import ImageMemory
from headrace.service.protocol import limits
from tests.multimodal.hosts import web_host
from tests.support.server import Server, wait_until
from tests.support.vision import data_url, noise, saved

ONE_TOKEN = {"max_new_tokens": 1}


def files(count, first=0):
    return [saved(noise(8, 8, seed=seed)) for seed in range(first, first + count)]


@pytest.fixture(scope="module")
def host():
    with web_host() as host:
        yield host


@pytest.fixture(scope="module")
def launched(tiny_smolvlm, host):
    memory = ImageMemory()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(image_inputs, "ImageMemory", lambda: memory)
        engine = Engine(model_path=str(tiny_smolvlm), max_total_tokens=4096, allowed_media_domains=[host.name])
    with engine:
        yield engine, memory


@pytest.fixture
def engine(launched):
    engine, memory = launched
    yield engine
    wait_until(lambda: (memory.used, memory.images) == (0, {}))


@pytest.fixture
def decoded(monkeypatch):
    seen, decode = [], ImageFile.decode
    monkeypatch.setattr(ImageFile, "decode", lambda file: seen.append(file) or decode(file))
    return seen


def test_a_batch_with_a_bad_last_prompt_decodes_nothing(engine, decoded):
    with pytest.raises(RequestError, match="maximum context length"):
        engine.generate(["<image>"] * 9 + ["<image>" + " a" * 9999], ONE_TOKEN, image_data=files(10))
    assert not decoded


@pytest.mark.parametrize("document", [None, {"pages_per_window": 2}])
def test_a_call_that_memory_cannot_hold_decodes_nothing(engine, decoded, monkeypatch, document):
    monkeypatch.setattr(limits, "MAX_LIVE_PIXEL_BYTES", 1000)
    with pytest.raises(RequestError, match="limit of 1000 bytes") as caught:
        engine.generate("<image>" * (1 if document else 2), ONE_TOKEN, image_data=files(2), document=document)
    assert caught.value.status == 503 and not decoded


def test_downloads_count_as_they_arrive(engine, host, monkeypatch):
    host.pages["/large"] = (200, {}, bytes(1 << 20))
    monkeypatch.setattr(limits, "MAX_LIVE_PIXEL_BYTES", 1 << 19)
    for document in (None, {}):
        with pytest.raises(RequestError, match="images of unfinished requests"):
            engine.generate("<image>", ONE_TOKEN, image_data=f"{host.url}/large", document=document)


def test_a_document_gives_its_memory_back(engine):
    pdf = saved(noise(40, 40), "PDF")
    assert len(engine.generate("<image>", ONE_TOKEN, image_data=data_url(pdf), document={})["output_ids"]) == 1


def test_unfinished_calls_count_and_share_images_and_a_cancelled_one_stops_decoding(
    engine, launched, decoded, monkeypatch
):
    memory, gate, decode = launched[1], threading.Event(), ImageFile.decode
    monkeypatch.setattr(ImageFile, "decode", lambda file: (decode(file), gate.wait())[0])

    def ask(images):
        return asyncio.ensure_future(engine.async_generate(["<image>"] * len(images), ONE_TOKEN, image_data=images))

    async def scenario():
        first = ask(files(20, 100))
        await asyncio.to_thread(wait_until, lambda: decoded)
        monkeypatch.setattr(limits, "MAX_LIVE_PIXEL_BYTES", memory.used)
        with pytest.raises(RequestError, match="images of unfinished requests"):
            await ask(files(1, 200))
        same = ask(files(1, 119))
        await asyncio.to_thread(wait_until, lambda: len(decoded) == 2)
        first.cancel()
        await asyncio.to_thread(wait_until, lambda: len(memory.images) == 1)
        gate.set()
        await same

    try:
        asyncio.run(scenario())
    finally:
        gate.set()
    assert len(decoded) == 2


def test_a_server_refuses_tiny_files_by_their_token_count(tiny_smolvlm):
    """The files are cut off after their headers, so decoding any of them would be another error."""
    images = [data_url(file[:60]) for file in files(100)]
    with Server(tiny_smolvlm, "--max-total-tokens", 4096) as server:
        texts = ["<image>"] * 99 + ["<image>" + " a" * 9999]
        assert "maximum context length" in server.post("/generate", {"text": texts, "image_data": images}).text
        assert "is damaged" in server.post("/generate", {"text": texts[:99], "image_data": images[:99]}).text
        server.assert_healthy()
