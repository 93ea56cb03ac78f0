"""Images across processes: an engine process, replicas and PD disaggregation."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from headrace.core.messages import SubmitReq
from headrace.core.multimodal import MultiModalItem
from headrace.engine.shared_fields import CompactSubmit, with_repeats, without_repeats
from tests.support.fleet import Fleet
from tests.support.rig import generate_req
from tests.support.server import Server
from tests.support.vision import data_url, noise


def test_shared_pixels_cross_to_an_engines_process_once():
    first, second = (MultiModalItem(token, 0, 1, 1, 1, bytes([token]) * 10_000) for token in (1, 2))
    shown = [(first, first), (), (second, first), (second,)]
    message = SubmitReq([generate_req(0, [1], 1, mm_items=mm_items) for mm_items in shown])
    wire = msgspec.msgpack.encode(without_repeats(message))
    assert len(wire) < 30_000
    assert with_repeats(msgspec.msgpack.decode(wire, type=CompactSubmit)) == message


def body(seed=0, n=1):
    sampling = {"temperature": 0, "max_new_tokens": 8, "n": n}
    return {"text": "See <image> here", "image_data": data_url(noise(50, 33, seed)), "sampling_params": sampling}


@pytest.mark.soak
def test_replicas_and_a_disaggregated_pair_give_the_same_answer(tiny_qwen):
    flags = ["--max-total-tokens", 4096, "--threads", 1]
    with Server(tiny_qwen, *flags, "--dp-size", 2) as replicas:
        (expected,) = {tuple(reply["output_ids"]) for reply in replicas.generate(**body(n=4))}
    with Fleet(tiny_qwen, flags, [[]], [[]]) as fleet, ThreadPoolExecutor() as pool:
        (prefill, decode), port = (member.server for member in fleet.members), fleet.prefills[0].bootstrap_port

        def through_both(room, decode_body):
            pairing = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": room}
            pool.submit(prefill.post, "/generate", body() | pairing)
            return decode.post("/generate", decode_body | pairing)

        assert tuple(through_both(1, body()).json()["output_ids"]) == expected
        assert through_both(2, body(seed=1)).status_code != 200  # the two requests differ only in their pixels
