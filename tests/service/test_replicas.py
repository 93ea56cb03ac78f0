import asyncio

import pytest
from msgspec.structs import replace

from headrace import LaunchError
from headrace.core.list_kind import ListKind
from headrace.core.messages import CommitReq, EngineUpdate, ReachedLength
from headrace.core.snapshot import ListStats
from headrace.core.weight_messages import LoadAdapterReq, UnloadAdapterReq
from headrace.engine.replicas import launch_together
from headrace.service.dispatch.sessions import SessionOptions
from headrace.service.protocol.adapter import AdapterSource
from headrace.service.protocol.call import Call, Prompt, RoutingFields, SessionParams
from headrace.service.protocol.weight_requests import DiskUpdate, GroupOptions
from headrace.service.reports.loads import loads_as_metrics
from tests.service.scripted import IDLE, scripted_replicas, settle
from tests.support.server import wait_until

pytestmark = pytest.mark.anyio

STAGED = (True, "", b"", True)


async def ranks(service, prompts=1, n=1, rank=None, **fields):
    batch = [Prompt(source=[5], sampling={"n": n})] * prompts
    generation = await service.submit(
        Call(prompts=batch, batch=prompts > 1, routing=RoutingFields(routed_dp_rank=rank), **fields)
    )
    return [sample.dp_rank for sample in generation.samples]


async def test_threads_memory_and_gpus_are_divided_among_replicas(tiny_model):
    _, engines = scripted_replicas(tiny_model, 3, threads=13, host_memory=900, tp_size=2)
    shares = [(engine.args.threads, engine.args.host_memory, engine.args.base_gpu_id) for engine in engines]
    assert shares == [(4, 300, 0), (4, 300, 2), (4, 300, 4)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [({"nnodes": 2}, "--nnodes"), ({"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}, "-port")],
)
async def test_what_replicas_cannot_do_is_refused(tiny_model, flags, cause):
    with pytest.raises(LaunchError, match=cause):
        scripted_replicas(tiny_model, 2, **flags)


def test_one_failed_launch_closes_the_other_replicas():
    class Started:
        closed = False

        def close(self):
            Started.closed = True

    def fail():
        raise LaunchError("no memory")

    with pytest.raises(LaunchError, match="no memory"):
        launch_together([Started, fail])
    wait_until(lambda: Started.closed)


async def test_each_prompt_goes_to_the_least_loaded_replica_with_its_samples(tiny_model):
    service, engines = scripted_replicas(tiny_model, 2)
    assert await ranks(service, prompts=2, n=2) == [0, 0, 1, 1]
    assert await ranks(service, prompts=2, rank=0, rid="pinned") == [0, 0]
    assert await ranks(service, prompts=3) == [1, 1, 0]
    for rid in ("pinned_0", "pinned_1"):
        engines[0].emit(rid, [9], ReachedLength(1))
    await asyncio.sleep(0)
    assert await ranks(service) == [0]


async def test_a_session_stays_where_its_first_turn_ran(tiny_model):
    service, engines = scripted_replicas(tiny_model, 2)
    session = SessionParams(id=service.open_session(SessionOptions(streaming=True)))
    await ranks(service, n=2, rank=1)
    for asked in (1, None, 0):
        assert await ranks(service, rank=asked, session=session, rid="turn") == [1]
        engines[1].emit("turn", [9], ReachedLength(1))
        await asyncio.sleep(0)
    service.close_session(session.id)
    assert engines[1].unpinned == [engines[1].submits[-1][0].pin]


@pytest.mark.parametrize("refusal", [None, "Replica 1: no memory"])
async def test_an_update_commits_only_once_every_replica_has_staged_it(tiny_model, refusal):
    service, (first, second) = scripted_replicas(tiny_model, 2)
    first.reply_to = lambda call: (not call.refusal, "Updated.") if isinstance(call, CommitReq) else STAGED
    second.reply_to = lambda call: (True, "Updated.") if isinstance(call, CommitReq) else None
    updating = asyncio.create_task(service.weights.from_disk(DiskUpdate(model_path="new")))
    for _ in range(20):
        await asyncio.sleep(0)
    (call,) = first.calls
    second.answer(call, *((False, "no memory") if refusal else STAGED))
    reply = await updating
    assert (reply.success, reply.message) == (not refusal, refusal or "Updated.")
    assert first.calls[1:] == [CommitReq(call.call, refusal)]
    assert second.calls[1:] == ([] if refusal else first.calls[1:])
    assert service.weights.model_path == ("scripted" if refusal else "new")


async def test_an_adapter_that_one_replica_refuses_is_left_on_none(tiny_model):
    service, (first, second) = scripted_replicas(tiny_model, 2)
    second.reply_to = lambda call: (not isinstance(call, LoadAdapterReq), "no memory")
    result = await service.adapters.load(AdapterSource(lora_name="sql", lora_path="somewhere"))
    assert (result.success, result.error_message, result.loaded_adapters) == (False, "Replica 1: no memory", {})
    assert [(type(call), call.slot) for call in first.calls] == [(LoadAdapterReq, 1), (UnloadAdapterReq, 1)]


async def test_each_replica_has_its_own_ranks_in_a_trainers_group(tiny_model):
    service, engines = scripted_replicas(tiny_model, 2, tp_size=2)
    group = GroupOptions(master_address="127.0.0.1", master_port=1, rank_offset=1, world_size=4)
    assert "4 ranks" in (await service.weights.join_group(group)).message
    assert (await service.weights.join_group(replace(group, world_size=5))).success
    assert [[call.rank_offset for call in engine.calls] for engine in engines] == [[1], [3]]


async def test_loads_and_gauges_go_by_rank_and_by_list(tiny_model):
    service, engines = scripted_replicas(tiny_model, 2, disaggregation_mode="decode")
    lengths = {ListKind.PD_PREALLOC: 1, ListKind.PD_RECEIVING: 2, ListKind.PD_RETRACTED: 4, ListKind.PD_HELD: 8}
    lists = IDLE.lists | {kind: ListStats(count, 16 * count) for kind, count in lengths.items()}
    engines[1].deliver(EngineUpdate(replace(IDLE, lists=lists, pools=(replace(IDLE.pool, used=32),)), [], [], []))
    await settle(lambda: service.reports.activity()["active_requests"] == 15)
    report = service.reports.loads()
    idle, busy = report["loads"]
    assert (idle["num_waiting_reqs"], busy["num_waiting_reqs"], busy["dp_rank"]) == (0, 15, 1)
    assert (busy["num_total_tokens"], busy["num_active_tokens"]) == (15 * 16, 12 * 16)
    queues = [busy["disaggregation"][f"decode_{name}_queue_reqs"] for name in ("prealloc", "transfer", "retracted")]
    assert queues == [1, 2, 12]
    assert b'sglang_disaggregation_decode_transfer_queue_reqs{dp_rank="1"} 2' in loads_as_metrics(report)
    lines = service.reports.metrics().decode().splitlines()
    series = [line for line in lines if "num_decode_transfer_queue_reqs" in line]
    assert len(series) == 4  # its help, its type and two ranks
    assert 'dp_rank="1",engine_type="decode"' in series[3] and series[3].endswith(" 2.0")
