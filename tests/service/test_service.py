import asyncio
import time

import pytest
from msgspec.structs import replace

from headrace import InvalidRequestError, LaunchError, RequestError
from headrace.core.messages import Aborted, AbortReq, EngineUpdate, ReachedLength
from headrace.core.sampling import TokenLogprob
from headrace.service.outputs.generate_reply import GenerateReplies, weight_versions
from headrace.service.protocol.call import Call, LogprobRequest, Prompt
from headrace.service.protocol.generate_request import GenerateRequest
from headrace.service.protocol.limits import MAX_CALL_LOGPROBS
from headrace.service.protocol.weight_requests import GroupName, VersionUpdate
from tests.service.scripted import IDLE, LONG_TEXT, scripted_service, settle

pytestmark = pytest.mark.anyio


def call(*sources, sampling=None, **options):
    prompts = [Prompt(source=source, sampling=sampling or {}) for source in sources]
    return Call(prompts=prompts, batch=len(prompts) > 1, **options)


async def test_a_call_becomes_one_message_with_named_children(tiny_model):
    service, engine = scripted_service(tiny_model)
    await service.submit(call([5], [6], sampling={"n": 2, "sampling_seed": -1}, rid="r"))
    (requests,) = engine.submits
    assert [(request.rid, request.parents, request.sampler.sample_index) for request in requests] == [
        ("r_0_0", ("r", "r_0"), 0),
        ("r_0_1", ("r", "r_0"), 1),
        ("r_1_0", ("r", "r_1"), 0),
        ("r_1_1", ("r", "r_1"), 1),
    ]
    assert {(request.sampler.seed, request.stream_interval) for request in requests} == {(2**63 - 1, None)}
    assert requests[0].stop.token_ids == {7, 2}  # the model's EOS and the tokenizer's


async def test_the_caller_beats_the_preferred_values_which_beat_the_models(tiny_model):
    defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 20.0}
    service, engine = scripted_service(tiny_model, defaults, preferred_sampling_params={"top_p": 0.5, "top_k": 3})
    for model_defaults in (True, False):
        await service.submit(call([5], sampling={"top_k": 7, "top_p": None}, model_defaults=model_defaults))
    samplers = [request.sampler for (request,) in engine.submits]
    assert [(s.temperature, s.top_p, s.top_k) for s in samplers] == [(0.6, 0.5, 7), (1.0, 0.5, 7)]


async def test_openai_defaults_leave_the_models_out(tiny_model):
    service, engine = scripted_service(tiny_model, {"temperature": 0.6}, sampling_defaults="openai")
    await service.submit(call([5], model_defaults=True))
    assert engine.submits[0][0].sampler.temperature == 1


async def test_bad_preferred_values_stop_the_launch(tiny_model):
    with pytest.raises(LaunchError, match=r"--preferred-sampling-params.*top_p"):
        scripted_service(tiny_model, preferred_sampling_params={"top_p": 2})


async def test_the_launch_seed_repeats_the_seeds_of_unseeded_requests(tiny_model):
    seeds = []
    for _ in range(2):
        service, engine = scripted_service(tiny_model, random_seed=3)
        await service.submit(call([5], [5]))
        seeds.append([request.sampler.seed for request in engine.submits[0]])
    assert seeds[0] == seeds[1] and len(set(seeds[0])) == 2


async def test_auto_truncate_clips_the_prompt_and_then_the_output(tiny_model):
    service, engine = scripted_service(tiny_model, allow_auto_truncate=True)
    await service.submit(call([5] * 5000, [5] * 4000, sampling={"max_new_tokens": 500, "min_new_tokens": 200}))
    lengths = [(len(r.prompt), r.stop.min_new_tokens, r.stop.max_new_tokens) for r in engine.submits[0]]
    assert lengths == [(4095, 1, 1), (4000, 96, 96)]


async def test_one_refusal_fails_the_call_and_withdraws_the_rest(tiny_model):
    service, engine = scripted_service(tiny_model)
    engine.refusal = lambda request: request.rid == "r_1" and Aborted("The request queue is full.", 503)
    with pytest.raises(RequestError, match="queue is full") as refusal:
        await service.submit(call([5], [6], [7], rid="r", stream=True))
    assert (refusal.value.status, engine.live) == (503, {})


async def test_one_failure_fails_a_whole_reply_without_waiting_for_the_rest(tiny_model):
    service, engine = scripted_service(tiny_model)
    with pytest.raises(RequestError, match="step failed"), await service.submit(call([5], [6], rid="r")) as generation:
        engine.emit("r_1", [], Aborted("The step failed.", 500))
        await generation.result()
    assert engine.live == {}


async def test_an_invalid_call_reaches_no_engine_and_frees_its_id(tiny_model):
    service, engine = scripted_service(tiny_model)
    with pytest.raises(InvalidRequestError):
        await service.submit(call(LONG_TEXT, "", rid="r"))
    assert engine.submits == [] and service.stats.requests.total() == 0
    await service.submit(call([5], rid="r"))
    assert [*engine.live] == ["r"]


async def test_a_slow_reader_gets_all_that_it_missed_in_one_delta(tiny_model):
    service, engine = scripted_service(tiny_model)
    generation = await service.submit(call([5], rid="r", stream=True))
    for token in range(100, 600):
        engine.emit("r", [token])
    engine.emit("r", [], ReachedLength(500))
    await settle(lambda: generation.finished)
    assert [delta.tokens for delta in await generation.read()] == [list(range(100, 600))]
    assert await generation.read() == []


@pytest.mark.parametrize(("incremental", "last"), [(False, " red red"), (True, " red")])
async def test_frames_are_cumulative_or_deltas(tiny_model, incremental, last):
    service, engine = scripted_service(tiny_model)
    request = GenerateRequest(text="a", rid="r", stream=True)
    replies = GenerateReplies(request, request.to_call(), await service.submit(request.to_call()), incremental)
    engine.emit("r", [2382])
    (first,) = await replies.frames()
    first["output_ids"].clear()  # a frame is the reader's own
    engine.emit("r", [2382], ReachedLength(2))
    (second,) = await replies.frames()
    assert (first["text"], second["text"], second["meta_info"]["completion_tokens"]) == (" red", last, 2)
    assert len(second["output_ids"]) == last.count("red")


async def test_an_update_with_only_a_snapshot_does_not_wake_the_event_loop(tiny_model, monkeypatch):
    _, engine = scripted_service(tiny_model)
    wakes = []
    with monkeypatch.context() as patch:
        patch.setattr(asyncio.get_running_loop(), "call_soon_threadsafe", lambda *args: wakes.append(args))
        engine.deliver(EngineUpdate(IDLE, [], [], []))
    assert wakes == []


async def test_an_abort_ends_a_call_that_is_being_tokenized(tiny_model, slow_tokenizer):
    service, engine = scripted_service(tiny_model)
    pending = asyncio.create_task(service.submit(call(LONG_TEXT, rid="r")))
    await settle(slow_tokenizer[0].is_set)
    await service.submit(call("short", rid="bystander"))
    service.abort(AbortReq("r"))
    (delta,) = await (await pending).result()
    assert isinstance(delta.sample.finish_info.reason, Aborted) and [*engine.live] == ["bystander"]


async def test_an_abort_pause_ends_a_call_that_is_being_tokenized(tiny_model, slow_tokenizer):
    service, engine = scripted_service(tiny_model)
    pending = asyncio.create_task(service.submit(call(LONG_TEXT)))
    await settle(slow_tokenizer[0].is_set)
    await service.pause("abort")
    (delta,) = await (await pending).result()
    assert (delta.sample.finish_info.reason.message, engine.submits) == ("Generation was paused.", [])


async def test_a_refused_request_counts_as_aborted_but_not_as_served(tiny_model):
    service, engine = scripted_service(tiny_model)
    engine.refusal = lambda request: Aborted("The request queue is full.", 503)
    with pytest.raises(RequestError):
        await service.submit(call([5, 6]))
    stats = service.stats
    assert (stats.aborted_requests.total(), stats.prompt_tokens.total(), stats.request_seconds.counts) == (1, 0, {})


async def test_a_call_that_no_queue_could_ever_hold_is_invalid(tiny_model):
    service, _ = scripted_service(tiny_model, max_queued_requests=2)
    with pytest.raises(RequestError, match="the limit is 6") as caught:
        await service.submit(call([5], sampling={"n": 7}))
    assert caught.value.status == 400


async def test_an_abort_during_tokenization_spares_the_rest_of_the_batch(tiny_model, slow_tokenizer):
    service, engine = scripted_service(tiny_model)
    pending = asyncio.create_task(service.submit(call(LONG_TEXT, "b", rid="r")))
    await settle(slow_tokenizer[0].is_set)
    service.abort(AbortReq("r_0"))
    slow_tokenizer[1].set()
    await pending
    assert [*engine.live] == ["r_1"]


async def test_a_caller_that_leaves_during_tokenization_counts_and_frees_its_id(tiny_model, slow_tokenizer):
    service, engine = scripted_service(tiny_model)
    pending = asyncio.create_task(service.submit(call(LONG_TEXT, rid="r")))
    await settle(slow_tokenizer[0].is_set)
    pending.cancel()
    await asyncio.wait([pending])
    await service.submit(call([5], rid="r"))
    assert (service.stats.aborted_requests.total(), len(engine.submits)) == (1, 1)


async def test_an_abort_that_overtakes_its_request_ends_one_arrival(tiny_model):
    service, engine = scripted_service(tiny_model)
    service.abort(AbortReq("r"))
    assert (await service.submit(call([5], [6], rid="r"))).finished and engine.submits == []
    assert not (await service.submit(call([5], rid="r"))).finished


async def test_a_large_call_goes_in_several_messages_and_an_abort_between_them_ends_all_of_it(tiny_model):
    service, engine = scripted_service(tiny_model)
    pending = asyncio.create_task(service.submit(call([5], sampling={"n": 4096}, rid="r")))
    await settle(lambda: engine.submits)
    service.abort(AbortReq("r"))
    assert len(await (await pending).result()) == service.stats.aborted_requests.total() == 4096
    assert sum(map(len, engine.submits)) < 4096 and engine.live == {}


async def test_an_unread_stream_of_unstated_length_is_ended_at_the_limit_on_logprobs(tiny_model):
    service, engine = scripted_service(tiny_model)
    prompt = Prompt(source=[5], sampling={}, logprobs=LogprobRequest(enabled=True, top=1023))
    generation = await service.submit(Call(prompts=[prompt], rid="r", stream=True, default_max_tokens=None))
    tokens = MAX_CALL_LOGPROBS // 1024 + 1
    engine.emit("r", [9] * tokens, logprobs=[TokenLogprob(9, 0.0)] * tokens)
    with pytest.raises(InvalidRequestError, match=str(MAX_CALL_LOGPROBS)):
        await generation.result()


async def test_a_drain_gives_up_on_a_stuck_step(tiny_model):
    service, engine = scripted_service(tiny_model, watchdog_timeout=100)
    generation = await service.submit(call([5]))
    engine.snapshot = replace(IDLE, step_started_at=time.monotonic() - 101)
    await service.drain()
    assert "100 s" in service.failure and not generation.finished


async def test_a_stopped_service_ends_its_calls_and_takes_no_more(tiny_model):
    service, _ = scripted_service(tiny_model)
    generation = await service.submit(call([5]))
    service.stop()
    for attempt in (generation.result, lambda: service.submit(call([5])), service.flush_cache):
        with pytest.raises(RequestError, match="shutting down"):
            await attempt()


async def test_a_sleeping_engine_is_unready_and_holds_up_no_drain(tiny_model):
    service, engine = scripted_service(tiny_model)
    generation = await service.submit(call([5]))
    engine.snapshot = replace(IDLE, paused=True, asleep=True)
    await service.resume()
    assert "memory is released" in service.not_ready_reason and service.failure is None
    await service.drain()
    service.stop()
    with pytest.raises(RequestError, match="shutting down"):
        await generation.result()


async def test_stopping_answers_a_call_that_waits_for_a_trainer(tiny_model):
    service, engine = scripted_service(tiny_model)
    engine.reply_to = lambda _: None
    joining = asyncio.create_task(service.weights.leave_group(GroupName()))
    await settle(lambda: engine.calls)
    service.stop()
    engine.answer(engine.calls[0], True, "Too late.")
    assert (await joining).message == "The server is shutting down."


async def test_a_call_aborted_before_the_engine_saw_it_has_one_empty_span(tiny_model, slow_tokenizer):
    service, engine = scripted_service(tiny_model)
    submitting = asyncio.create_task(service.submit(call(LONG_TEXT)))
    await settle(slow_tokenizer[0].is_set)
    engine.snapshot = replace(IDLE, weight_version="2")
    await service.weights.update_version(VersionUpdate("2", abort_all_requests=False))
    service.abort(AbortReq(abort_all=True))
    (sample,) = (await submitting).samples
    spans = [{"version": "2", "start": 0, "end": 0}]
    assert weight_versions(sample) == {"weight_version": "2", "weight_versions": spans}


@pytest.mark.parametrize(
    ("abort", "left"),
    [
        (AbortReq("r_0_1"), ["r_0_0", "r_1_0", "r_1_1"]),
        (AbortReq("r_1"), ["r_0_0", "r_0_1"]),
        (AbortReq("r_0", prefix=True), ["r_1_0", "r_1_1"]),
        (AbortReq("r_", prefix=True), []),
        (AbortReq("r_2"), ["r_0_0", "r_0_1", "r_1_0", "r_1_1"]),
    ],
)
async def test_a_call_that_is_being_tokenized_lists_and_sends_only_unaborted_samples(
    tiny_model, slow_tokenizer, abort, left
):
    service, engine = scripted_service(tiny_model)
    pending = asyncio.create_task(service.submit(call(LONG_TEXT, "b", sampling={"n": 2}, rid="r")))
    await settle(slow_tokenizer[0].is_set)
    service.abort(abort)
    preparing = (await service.overview_builder.build()).preparing
    assert (preparing.count, [request.rid for request in preparing.requests]) == (len(left), left)
    if left:
        slow_tokenizer[1].set()
    samples = (await pending).samples
    assert [*engine.live] == [sample.rid for sample in samples if sample.finish_info is None] == left
    assert service.stats.aborted_requests.total() == 4 - len(left)


async def test_a_large_call_whose_caller_leaves_during_tokenization_is_counted_and_drained(tiny_model, slow_tokenizer):
    service, engine = scripted_service(tiny_model)
    pending = asyncio.create_task(service.submit(call(LONG_TEXT, sampling={"n": 1000})))
    await settle(slow_tokenizer[0].is_set)
    draining = asyncio.create_task(service.drain())
    await service.overview_builder.build()
    assert not draining.done()
    pending.cancel()
    await draining
    assert (service.stats.aborted_requests.total(), service.budget.used, engine.submits) == (1000, 0, [])
