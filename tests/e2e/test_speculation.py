"""Tokens and logprobs are plainly equal with and without speculation, on the native kernels."""

import json
import threading

import numpy as np
import pytest

import headrace
from headrace.scheduler.scheduler import Scheduler
from headrace.text.chat.parsers.reasoning_tracker import ReasoningPhase
from headrace.text.grammar.reasoning import ReasoningConstraint
from headrace.text.tokenizer import load_tokenizer
from tests.support.adapters import write_adapter
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint, write_tiny_llama
from tests.support.speculation import eager_drafting

WORDS = [260, 282, 284, 288]
# With so few tokens to choose from, a random model repeats itself enough for n-grams.
FEW = {"logit_bias": dict.fromkeys(map(str, WORDS), 30), "max_new_tokens": 60}
PROMPTS = [np.random.default_rng(length).choice(WORDS, length).tolist() for length in (5, 32, 47)]
SEEDED = {"temperature": 0.6, "top_k": 3, "top_p": 0.95, "sampling_seed": 7}
PENALTIES = {"frequency_penalty": 0.05, "presence_penalty": 0.3, "repetition_penalty": 1.1}
SCHEMA = {
    "type": "object",
    "properties": {"answers": {"type": "array", "items": {"type": "boolean"}, "minItems": 6, "maxItems": 6}},
    "required": ["answers"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def flags(tiny_model, tmp_path_factory):
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), tiny_model)
    sizes = {"max_total_tokens": 320, "max_running_requests": 6, "chunked_prefill_size": 24, "threads": 1}
    return sizes | {"model_path": tiny_model, "reasoning_parser": "qwen3", "lora_paths": [f"tuned={adapter}"]}


@pytest.fixture(scope="module")
def plain(flags):
    with headrace.Engine(**flags) as engine:
        yield engine


@pytest.fixture(scope="module")
def draft_model(tmp_path_factory):
    """The served model, with a little noise in one matrix."""
    folder, weights = write_tiny_llama(tmp_path_factory.mktemp("draft")), random_weights(TINY_LLAMA)
    name = "model.layers.1.mlp.down_proj.weight"
    weights[name] = (weights[name] * np.random.default_rng(0).normal(1, 0.2, weights[name].shape)).astype("float16")
    return str(write_checkpoint(folder, TINY_LLAMA, weights))


@pytest.fixture(scope="module", params=["NGRAM", "STANDALONE"])
def engine(request, flags, draft_model):
    draft = {"speculative_draft_model_path": draft_model} if request.param == "STANDALONE" else {}
    with eager_drafting(), headrace.Engine(**flags, **draft, speculative_algorithm=request.param) as engine:
        yield engine


def ask(engine, sampling, prompts=PROMPTS, **options):
    return engine.generate(
        input_ids=prompts, sampling_params=FEW | sampling, return_logprob=True, top_logprobs_num=2, **options
    )


def answer(reply):
    fields = [name for name in reply["meta_info"] if name.endswith("logprobs")] + ["finish_reason", "weight_versions"]
    return reply["text"], reply["output_ids"], {name: reply["meta_info"][name] for name in fields}


def total(replies, field):
    return sum(reply["meta_info"].get(field, 0) for reply in replies)


def same_answers(engine, plain, sampling, **options):
    replies = ask(engine, sampling, **options)
    assert list(map(answer, replies)) == list(map(answer, ask(plain, sampling, **options)))
    assert 0 < total(replies, "spec_num_correct_drafts") < total(replies, "spec_num_proposed_drafts")
    return replies


@pytest.mark.parametrize(
    ("sampling", "options"),
    [
        ({"temperature": 0}, {"logprob_start_len": 2}),
        (SEEDED | {"n": 2, "max_new_tokens": 20}, {}),
        (SEEDED | PENALTIES, {}),
        (SEEDED, {"lora_path": "tuned"}),
    ],
    ids=["greedy with prompt logprobs", "seeded", "penalties", "adapter"],
)
def test_equal_answers(engine, plain, sampling, options):
    replies = same_answers(engine, plain, sampling, **options)
    assert {len(reply["output_ids"]) for reply in replies} == {(FEW | sampling)["max_new_tokens"]}


@pytest.mark.parametrize("kind", ["stop", "stop_token_ids"])
def test_equal_stops_after_a_minimum_length(engine, plain, kind):
    (free,) = ask(plain, SEEDED, PROMPTS[:1])
    stops = [free["text"][90:102]] if kind == "stop" else free["output_ids"][:1]
    replies = same_answers(engine, plain, SEEDED | {kind: stops, "min_new_tokens": 18})
    assert any(reply["meta_info"]["finish_reason"]["type"] == "stop" for reply in replies)


def test_equal_answers_through_retraction(engine, plain):
    assert total(same_answers(engine, plain, SEEDED | {"max_new_tokens": 120}), "num_retractions")


def test_a_schema_behind_thinking(engine, plain, tiny_model, monkeypatch):
    """The prompts hold the end-of-reasoning marker, so that n-gram drafts also cross it."""
    roll_back, phases = ReasoningConstraint.roll_back, set()

    def roll_back_and_note(constraint, tokens):
        phases.add(
            (constraint._states[-1].reasoning_state.phase, constraint._states[-1 - tokens].reasoning_state.phase)
        )
        roll_back(constraint, tokens)

    monkeypatch.setattr(ReasoningConstraint, "roll_back", roll_back_and_note)
    syntax = [load_tokenizer(tiny_model).encode(text)[0] for text in ['{"', '":', "[", ",", "]", "}", "true", "false"]]
    sampling = SEEDED | {"json_schema": json.dumps(SCHEMA), "custom_params": {"thinking_budget": 9}}
    sampling["logit_bias"] = dict.fromkeys(map(str, syntax), 30)
    earlier = ask(plain, sampling, require_reasoning=True)
    prompts = [reply["output_ids"][:-1] + PROMPTS[0] for reply in earlier]
    for reply in same_answers(engine, plain, sampling, prompts=prompts, require_reasoning=True):
        reasoning, _, content = reply["text"].partition("</think>")
        assert reasoning and [type(each) for each in json.loads(content)["answers"]] == [bool] * 6
    assert (ReasoningPhase.ANSWERING, ReasoningPhase.THINKING) in phases


def test_values_that_are_checked_when_they_are_finished(engine, plain):
    pair = {"type": "array", "prefixItems": [{"enum": [1, 2]}] * 2, "items": False, "minItems": 2, "uniqueItems": True}
    sampling = SEEDED | {"json_schema": json.dumps(pair), "custom_params": {"thinking_budget": 3}, "n": 4}
    replies = same_answers(engine, plain, sampling | {"temperature": 2}, require_reasoning=True)
    for reply in replies:
        first, second = json.loads(reply["text"].partition("</think>")[2])
        assert reply["meta_info"]["finish_reason"]["type"] == ("abort" if first == second else "stop")
    assert {reply["meta_info"]["finish_reason"]["type"] for reply in replies} == {"abort", "stop"}


def test_an_update_in_the_middle_of_an_answer(engine, plain, flags, tmp_path, monkeypatch, pool):
    other, commit, is_midway = write_tiny_llama(tmp_path, seed=1), Scheduler.commit, threading.Event()
    (before,) = ask(plain, SEEDED, PROMPTS[:1])

    def commit_and_stop_midway(scheduler, result):
        commit(scheduler, result)
        if not is_midway.is_set() and any(len(tokens) > 1 for tokens in result.tokens):
            scheduler.paused = True
            is_midway.set()

    monkeypatch.setattr(Scheduler, "commit", commit_and_stop_midway)
    pending = pool.submit(ask, engine, SEEDED, PROMPTS[:1])
    assert is_midway.wait(60)
    engine.pause_generation("retract")
    for each in (engine, plain):
        assert each.update_weights_from_disk(other, weight_version="v2")[0]
    engine.continue_generation()
    (reply,) = pending.result()
    old, new = reply["meta_info"]["weight_versions"]
    tokens, cut = reply["output_ids"], old["end"]
    (after,) = ask(plain, SEEDED | {"max_new_tokens": len(tokens) - cut}, [PROMPTS[0] + tokens[:cut]])
    for each in (engine, plain):
        assert each.update_weights_from_disk(flags["model_path"], weight_version="default")[0]
    field = "output_token_logprobs"
    assert reply["meta_info"][field] == before["meta_info"][field][:cut] + after["meta_info"][field]
    assert (old["version"], new) == ("default", {"version": "v2", "start": cut, "end": 60})


def test_drafting_goes_on_after_memory_was_released(engine, plain):
    ask(engine, SEEDED)
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    same_answers(engine, plain, SEEDED)


@pytest.mark.parametrize(("served_rows", "draft_rows"), [(49152, 49280), (49280, 49152)])
def test_quantised_models_whose_vocabularies_are_padded_differently(tmp_path, served_rows, draft_rows):
    config = TINY_LLAMA | {"vocab_size": 49280}
    weights, folders = random_weights(config), []
    for rows in (served_rows, draft_rows):
        own = {name: values[:rows] for name, values in weights.items()}
        folders.append(write_checkpoint(write_tiny_llama(tmp_path / str(rows)), config | {"vocab_size": rows}, own))
    flags = {"model_path": str(folders[0]), "quantization": "int4", "kv_cache_dtype": "int8", "threads": 1}
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(folders[1])}
    with eager_drafting(), headrace.Engine(**flags) as plain, headrace.Engine(**flags, **drafting) as engine:
        for sampling in (SEEDED | PENALTIES, SEEDED | {"regex": "[a-z ]{500}", "min_new_tokens": 9}):
            replies = ask(engine, sampling, PROMPTS[:1])
            assert list(map(answer, replies)) == list(map(answer, ask(plain, sampling, PROMPTS[:1])))
            assert total(replies, "spec_num_correct_drafts") > 30


def test_a_real_model_copies_a_text_in_few_steps(smollm):
    text = "The old mill stands where the river bends, a mile below the village, and its wheel has begun to turn again."
    prompt = f"<|im_start|>user\nRepeat this text.\n\n{text}<|im_end|>\n<|im_start|>assistant\n"
    with headrace.Engine(model_path=smollm, threads=1, speculative_algorithm="NGRAM") as engine:
        reply = engine.generate(prompt, {"temperature": 0, "max_new_tokens": 32})
    assert text in reply["text"] and reply["meta_info"]["spec_accept_length"] > 1.5
