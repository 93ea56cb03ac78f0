import base64
import pickle
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint
from tests.support.server import Server

CONFIG = TINY_LLAMA | {"vocab_size": 320, "max_position_embeddings": 131072}
PROMPT = list(range(200))
KEY = "admin"


def post(server, route, **body):
    response = server.post(route, body)
    assert response.status_code == 200, response.text
    return response.json()


def from_disk(server, folder, version):
    post(server, "/update_weights_from_disk", model_path=str(folder), weight_version=version)


def from_safetensors(server, folder, version):
    body = Path(folder, "model.safetensors").read_bytes()
    response = server.http.post("/update_weights_from_tensor", params={"weight_version": version}, content=body)
    assert response.status_code == 200, response.text


def from_pickles_in_a_transaction(server, folder, version):
    post(server, "/begin_weight_update")
    for pair in load_file(folder / "model.safetensors").items():
        serialized = [base64.b64encode(pickle.dumps([pair])).decode()]
        post(server, "/update_weights_from_tensor", serialized_named_tensors=serialized, weight_version=version)
    post(server, "/end_weight_update")


def answer(server):
    sampling = {"max_new_tokens": 8, "sampling_seed": 1, "ignore_eos": True}
    facts = server.generate(input_ids=PROMPT, sampling_params=sampling, return_logprob=True)["meta_info"]
    return facts["cached_tokens"], facts["output_token_logprobs"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A server, two checkpoints, and what it answered when it was fresh on the second."""
    old, new = (write_checkpoint(tmp_path_factory.mktemp("rl"), CONFIG, random_weights(CONFIG, s)) for s in (0, 1))
    flags = ["--skip-tokenizer-init", "--admin-api-key", KEY, "--max-total-tokens", 131072]
    with Server(new, *flags, key=KEY) as server:
        yield server, old, new, answer(server)
        server.assert_healthy()


@pytest.mark.parametrize("pause", [None, "in_place", "retract"])
@pytest.mark.parametrize("update", [from_disk, from_safetensors, from_pickles_in_a_transaction])
def test_a_stream_runs_through_an_update_and_later_answers_are_a_fresh_servers(trained, update, pause):
    server, old, new, fresh = trained
    from_disk(server, old, "old")
    assert answer(server) != fresh
    endless = {"max_new_tokens": 100_000, "ignore_eos": True}
    with server.stream(input_ids=PROMPT, sampling_params=endless, rid="rollout") as frames:
        next(frames)
        if pause:
            post(server, "/pause_generation", mode=pause)
        update(server, new, "new")
        post(server, "/continue_generation")
        next(frame for frame in frames if frame["meta_info"]["weight_version"] == "new")
        server.post("/abort_request", {"rid": "rollout"})
        *_, last = frames
    first, second = last["meta_info"]["weight_versions"]
    assert (first["version"], first["start"], second["version"], second["start"]) == ("old", 0, "new", first["end"])
    assert second["end"] == last["meta_info"]["completion_tokens"]
    assert server.http.get("/model_info").json()["weight_version"] == "new"
    assert answer(server) == (192 if pause == "retract" else 0, fresh[1])  # a retraction recomputes the prompt


def test_a_server_that_starts_on_random_weights_reports_the_checkpoint_that_it_is_given(trained):
    _, old, new, fresh = trained
    with Server(old, "--skip-tokenizer-init", "--load-format", "dummy", "--max-total-tokens", 1024) as server:
        assert server.http.get("/model_info").json()["load_format"] == "dummy"
        from_disk(server, new, "1")
        info = server.http.get("/model_info").json()
        assert (info["load_format"], info["model_path"], answer(server)) == ("safetensors", str(new), fresh)


def test_a_refused_update_is_a_400_and_changes_nothing(trained, tmp_path):
    server, _, new, fresh = trained
    from_disk(server, new, "good")
    weights = random_weights(CONFIG, 2)
    bad = write_checkpoint(tmp_path, CONFIG, weights | {"lm_head.weight": weights["lm_head.weight"][1:]})
    response = server.post("/update_weights_from_disk", {"model_path": str(bad), "weight_version": "bad"})
    assert (response.status_code, response.json()["success"]) == (400, False)
    assert "lm_head.weight has shape [319, 32]" in response.json()["message"]
    assert server.http.get("/model_info").json()["weight_version"] == "good"
    assert answer(server) == fresh


def test_a_request_waits_for_released_memory(trained, pool):
    server, _, new, fresh = trained
    post(server, "/release_memory_occupation")
    waiting = pool.submit(answer, server)
    post(server, "/resume_memory_occupation", tags=["weights"])
    from_safetensors(server, new, "new")
    norm = post(server, "/get_weights_by_name", name="model.norm.weight", truncate_size=2)
    assert norm == load_file(new / "model.safetensors")["model.norm.weight"][:2].tolist()
    assert not waiting.done()
    post(server, "/resume_memory_occupation")
    assert waiting.result() == fresh
