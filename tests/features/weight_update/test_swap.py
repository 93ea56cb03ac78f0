import json
import random
import threading
import weakref
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from headrace.core.messages import ABORTED_ON_REQUEST, ContinueReq, PauseReq, ReachedLength, SubmitReq
from headrace.core.weight_messages import ReadWeightReq, UpdateFromDiskReq, UpdateFromFileReq
from headrace.engine.launch import make_loop
from headrace.engine.thread import ThreadEngine
from headrace.features.weight_update.incoming_tensors import UpdateError
from tests.features.weight_update.rig import EMBEDDING, HEAD, KEY, NEW, NORM, OLD, PROMPT, Engine
from tests.models.gguf.samples import MODELS, sample
from tests.support.adapters import write_adapter
from tests.support.rig import generate_req
from tests.support.server import wait_until

TIED = {"tie_word_embeddings": True}


def without(weights, name):
    return {each: values for each, values in weights.items() if each != name}


@pytest.fixture(params=["staged", "in place"])
def engine(request, engine):
    if request.param == "in place":
        engine.model.spare_memory = lambda: 0
    return engine


def test_a_repeated_prompt_reuses_nothing_and_equals_a_fresh_server(engine, store, new_logprobs):
    engine.logprobs()
    assert engine.finish(engine.submit()).cached == 192
    engine.call(UpdateFromDiskReq, store.checkpoint(NEW, shards=3), "new")
    answer = engine.finish(engine.submit())
    assert (answer.cached, answer.logprobs, answer.spans) == (0, new_logprobs, [("new", 0, 6)])


@pytest.mark.parametrize("flags", [{}, {"quantization": "int8"}, {"quantization": "int4"}, {"dtype": "float32"}])
def test_tensors_that_arrive_one_by_one_reach_every_fused_and_quantized_copy(store, flags):
    engine = Engine(store, **flags)
    for name in random.Random(0).sample(list(NEW), len(NEW)):
        engine.send_tensors({name: NEW[name]})
    assert engine.logprobs() == Engine(store, NEW, **flags).logprobs()
    assert engine.snapshot.weight_version == "old"


@pytest.mark.parametrize("flags", [{}, {"quantization": "int8"}])
def test_float32_is_rounded_as_if_the_trainer_had_saved_it_in_the_models_dtype(store, flags):
    matrices = {name: values for name, values in NEW.items() if values.ndim == 2}
    engine = Engine(store, **flags)
    engine.send_tensors({name: values.astype(np.float32) * np.float32(1.0001) for name, values in matrices.items()})
    assert engine.logprobs() == Engine(store, OLD | matrices, **flags).logprobs()


def test_a_survivor_goes_on_and_its_kv_is_never_reused(engine, store):
    survivor = engine.submit(new=40)
    engine.run_until(lambda: len(engine.tokens(survivor)) == 5)
    engine.call(PauseReq, "in_place")
    engine.send_tensors(NEW, weight_version="new")
    engine.call(ContinueReq)
    assert engine.finish(survivor).spans == [("old", 0, 5), ("new", 5, 40)]
    prompt = PROMPT + engine.tokens(survivor)
    follower = engine.finish(engine.submit(prompt))
    assert (follower.cached, follower.logprobs) == (0, Engine(store, NEW).logprobs(prompt))


def test_after_a_retraction_a_request_continues_as_on_a_fresh_server(engine, store):
    request = engine.submit(new=12)
    engine.run_until(lambda: len(engine.tokens(request)) == 5)
    engine.call(PauseReq, "retract")
    engine.call(UpdateFromDiskReq, store.checkpoint(NEW), "new")
    assert len(engine.tokens(request)) == 5
    engine.call(ContinueReq)
    assert engine.finish(request).logprobs[5:] == Engine(store, NEW).logprobs(PROMPT + engine.tokens(request)[:5], 7)


def test_steps_run_while_an_update_is_prepared(engine, store, old_logprobs, monkeypatch):
    ops, go_on = engine.model.backend.ops, threading.Event()
    replacement = ops.prepare_matrix_update
    monkeypatch.setattr(ops, "prepare_matrix_update", lambda *args: go_on.wait(60) and replacement(*args))
    call = engine.start(UpdateFromFileReq, store.file(NEW), "new")
    assert engine.logprobs() == old_logprobs
    go_on.set()
    assert engine.reply(call).success


def test_requests_are_aborted_only_if_the_update_succeeds(engine, store):
    engine.call(PauseReq, "in_place")
    spared = engine.submit()
    engine.refusal(UpdateFromFileReq, store.file({"nothing": NEW[NORM]}), abort_all=True)
    assert not engine.outputs[spared]
    engine.send_tensors(NEW, abort_all=True)
    assert engine.finish(spared).reason == ABORTED_ON_REQUEST


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({HEAD: NEW[HEAD][:-1]}, "lm_head.weight has shape [319, 32], but the model's is [320, 32]"),
        ({HEAD: NEW[HEAD].astype(np.int8)}, "lm_head.weight is I8"),
        ({KEY.replace("k_proj", "k_prj"): NEW[KEY]}, f"the nearest is {KEY}"),
    ],
)
def test_one_bad_tensor_changes_nothing(engine, store, old_logprobs, change, message):
    assert message in engine.refusal(UpdateFromFileReq, store.file(NEW | change), "new")
    assert (engine.logprobs(), engine.snapshot.weight_version) == (old_logprobs, "old")


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_the_weights_of_a_trainer_that_diverged_change_nothing(engine, store, old_logprobs, value):
    for name, dtype in product((KEY, NORM), (NEW[KEY].dtype, np.float16, np.float32)):
        (values := NEW[name].astype(dtype)).flat[5] = value
        assert f"{name} holds a NaN" in engine.refusal(UpdateFromFileReq, store.file(NEW | {name: values}), "new")
    assert (engine.logprobs(), engine.snapshot.weight_version) == (old_logprobs, "old")


def test_a_bad_checkpoint_changes_nothing(engine, store, old_logprobs):
    truncated = Path(store.checkpoint(NEW), "model.safetensors")
    truncated.write_bytes(truncated.read_bytes()[:-1])
    for path, message in [
        (store.checkpoint(NEW | {HEAD: NEW[HEAD].T.copy()}), "lm_head.weight has shape [32, 320]"),
        (store.checkpoint(without(NEW, HEAD)), "no tensor lm_head.weight"),
        (str(truncated.parent), "truncated or damaged"),
        (str(truncated.parent / "absent"), "there is no folder"),
        (write_adapter(truncated.parent / "adapter", engine.args.model_path), "holds a LoRA adapter"),
    ]:
        assert message in engine.refusal(UpdateFromDiskReq, path, "new")
    assert (engine.logprobs(), engine.snapshot.weight_version) == (old_logprobs, "old")


def test_a_bad_upload_is_explained_without_its_temporary_path(engine, store):
    wide = Path(store.file({NORM: NEW[NORM].astype(np.float64)}))
    assert engine.refusal(UpdateFromFileReq, str(wide)).startswith(f"{NORM} is F64")
    wide.write_bytes(wide.read_bytes()[:-1])
    message = engine.refusal(UpdateFromFileReq, str(wide))
    assert "not a whole safetensors file" in message and str(wide) not in message


def test_no_checkpoint_stays_open_to_keep_its_space_once_deleted(store):
    engine = Engine(store)
    engine.call(UpdateFromDiskReq, store.checkpoint(NEW))
    engine.send_tensors(NEW)
    folder = Path(engine.args.model_path).parent
    assert not [path for path in Path("/proc/self/fd").iterdir() if path.resolve().is_relative_to(folder)]


def test_a_value_that_the_models_dtype_cannot_hold_changes_nothing(store):
    engine = Engine(store, dtype="float16")
    before = engine.logprobs()
    huge = NEW | {KEY: np.full(NEW[KEY].shape, 1e6, np.float32)}
    assert f"{KEY} holds values too large for float16" in engine.refusal(UpdateFromFileReq, store.file(huge))
    assert engine.logprobs() == before


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rms_norm_eps": 0.001}, "rms_norm_eps (0.001, not 1e-05)"),
        ({"rope_theta": 500.0}, "rope_theta (500.0, not 10000.0)"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling"),
        ({"num_hidden_layers": 1}, "num_hidden_layers (1, not 2)"),
        ({"num_key_value_heads": 4}, "num_key_value_heads (4, not 2)"),
        (TIED, "tie_word_embeddings (True, not False)"),
        ({"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}, "model_type (qwen2, not llama)"),
    ],
)
def test_a_config_that_computes_differently_is_refused_by_its_field(store, config, message):
    assert message in Engine(store).refusal(UpdateFromDiskReq, store.checkpoint(NEW, **config))


def test_a_config_may_be_respelled_and_is_overridden_as_at_launch(store):
    flags = {"json_model_override_args": {"rms_norm_eps": 0.001}}
    rope = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 10000}}
    path = store.checkpoint(NEW | {"stray": NEW[NORM]}, **rope, layer_types=["full_attention"] * 2, eos_token_id=7)
    engine = Engine(store, **flags)
    engine.call(UpdateFromDiskReq, path)
    assert engine.logprobs() == Engine(store, NEW, **flags).logprobs()


@pytest.mark.parametrize("config", [{}, TIED])
def test_a_server_that_starts_on_random_weights_becomes_a_fresh_one(store, config):
    weights = without(NEW, HEAD) if config else NEW
    engine = Engine(store, config=config, load_format="dummy")
    engine.call(UpdateFromDiskReq, store.checkpoint(weights, **config))
    assert engine.logprobs() == Engine(store, weights, config).logprobs()


@pytest.mark.parametrize("name", MODELS)
def test_a_gguf_file_is_a_checkpoint_too(store, name):
    engine, prompt = Engine(store, model_path=str(sample(name)), max_total_tokens=64), [5, 6, 7]
    fresh = engine.logprobs(prompt)
    engine.send_tensors(
        {each: np.ones(held.shape, np.float32) for each, held in engine.model.weights.parameters.items()}
    )
    assert engine.logprobs(prompt) != fresh
    assert engine.call(UpdateFromDiskReq, str(sample(name))).document == b"gguf"
    assert engine.logprobs(prompt) == fresh


def test_what_a_launch_ignores_is_ignored(engine, new_logprobs):
    engine.send_tensors(NEW | {"model.rotary_emb.inv_freq": np.ones(8), "model.position_ids": np.arange(4)})
    assert engine.logprobs() == new_logprobs


@pytest.mark.parametrize("saved_head", [{}, {HEAD: OLD[EMBEDDING]}])
@pytest.mark.parametrize("sent", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_head_follows_the_embedding(store, saved_head, sent):
    engine = Engine(store, without(OLD, HEAD) | saved_head, TIED)
    engine.send_tensors(dict.fromkeys(sent, NEW[EMBEDDING]))
    assert engine.logprobs() == Engine(store, OLD | dict.fromkeys([EMBEDDING, HEAD], NEW[EMBEDDING])).logprobs()


def test_an_untied_head_stays(engine, store):
    engine.send_tensors({EMBEDDING: NEW[EMBEDDING]})
    assert engine.logprobs() == Engine(store, OLD | {EMBEDDING: NEW[EMBEDDING]}).logprobs()


def test_a_tied_pair_takes_one_value(store):
    engine = Engine(store, without(OLD, HEAD), TIED)
    assert "gives them different values" in engine.refusal(UpdateFromFileReq, store.file(NEW))
    engine.call(UpdateFromDiskReq, store.checkpoint(without(NEW, HEAD), **TIED))
    assert engine.logprobs() == Engine(store, NEW | {HEAD: NEW[EMBEDDING]}).logprobs()


def test_weights_are_read_back_as_they_are_now(engine):
    engine.send_tensors(NEW)
    for name in (KEY, KEY.replace("weight", "bias"), "model.layers.0.mlp.up_proj.weight", NORM):
        for count in (3, 10**9):
            values = json.loads(engine.call(ReadWeightReq, name, count).document)
            assert values == NEW[name][:count].astype(np.float32).tolist()
    assert f"the nearest is {NORM}" in engine.refusal(ReadWeightReq, "norm.weight", 1)


def fail_at(ops, monkeypatch, number, error):
    """Makes one replacement raise. Returns weak references to those that were made."""
    replacement, made = ops.prepare_matrix_update, []

    def replace(*args):
        if len(made) == number:
            made.append(lambda: None)
            raise error()
        change = replacement(*args)
        made.append(weakref.ref(wrapped := lambda: change()))
        return wrapped

    monkeypatch.setattr(ops, "prepare_matrix_update", replace)
    return made


def test_staging_that_runs_out_of_memory_writes_in_place(store, monkeypatch, new_logprobs, caplog):
    engine = Engine(store)
    fail_at(engine.model.backend.ops, monkeypatch, 5, MemoryError)
    engine.send_tensors(NEW)
    assert "steps wait while the update is written" in caplog.text
    assert engine.finish(engine.submit()).reason == ReachedLength(6)
    assert engine.logprobs() == new_logprobs


def test_a_failed_update_frees_what_it_staged_at_once(store, monkeypatch):
    engine = Engine(store)
    made = fail_at(engine.model.backend.ops, monkeypatch, 5, lambda: UpdateError("bad"))
    assert engine.refusal(UpdateFromFileReq, store.file(NEW)) == "bad"
    assert [change() for change in made] == [None] * 6


def test_a_write_in_place_that_breaks_stops_the_engine_and_answers_everyone(store, monkeypatch):
    engine = Engine(store)
    engine.model.spare_memory = lambda: 0
    matrices = sum(values.ndim == 2 for values in NEW.values())
    fail_at(engine.model.backend.ops, monkeypatch, matrices + 5, lambda: OSError("the disk is gone"))
    running = ThreadEngine(None, partial(make_loop, engine.args, engine.model), engine.deliver)
    running.send(PauseReq(0, "in_place"))
    running.send(SubmitReq([generate_req(1, PROMPT, 4)]))
    running.send(UpdateFromFileReq(2, store.file(NEW)))
    assert "some of its tensors written: the disk is gone" in running.wait()
    wait_until(lambda: 2 in engine.replies)
    assert not engine.replies[2].success
    assert engine.outputs[1][-1].finish_info.reason.status == 500


def test_closing_waits_for_an_update_that_is_being_prepared(store, monkeypatch, pool):
    engine, entered, leave = Engine(store), threading.Event(), threading.Event()
    monkeypatch.setattr("headrace.features.weight_update.swap._stage", lambda *_: entered.set() or leave.wait(60))
    running = ThreadEngine(None, partial(make_loop, engine.args, engine.model), engine.deliver)
    running.send(UpdateFromFileReq(0, store.file(NEW)))
    assert entered.wait(60)
    closing = pool.submit(running.close)
    wait_until(lambda: engine.replies)
    with pytest.raises(TimeoutError):
        closing.result(0.05)
    leave.set()
    closing.result(60)
    assert not engine.replies[0].success
