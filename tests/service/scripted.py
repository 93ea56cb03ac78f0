"""A fake engine whose every output is written by the test."""

import asyncio

import msgspec

from headrace.config.flags import build_args
from headrace.core.cache_group import PoolSpec
from headrace.core.info import EngineInfo, Limits, ModelInfo
from headrace.core.list_kind import ListKind
from headrace.core.messages import (
    AbortReq,
    ControlCall,
    ControlReply,
    EngineUpdate,
    ExpectReq,
    FinishInfo,
    ListRequestsReq,
    RefusedReq,
    RequestOutput,
    SubmitReq,
    Timings,
    UnpinReq,
    WeightSpan,
)
from headrace.core.request_listing import ListContents
from headrace.core.snapshot import ListStats, PoolStats, Snapshot, Totals
from headrace.service.service import Service

LONG_TEXT = "word " * 1000  # is tokenized off the event loop

IDLE = Snapshot(
    lists=dict.fromkeys(ListKind, ListStats()),
    pools=(PoolStats(capacity=4096, free=4096, evictable=0, used=0),),
    totals=Totals(),
    max_running_requests=4,
    weight_version="default",
    paused=False,
    retracted_requests=0,
    tokens_per_second=0.0,
    recent_cache_hit_rate=0.0,
    step_started_at=None,
)


class ScriptedEngine:
    """Accepts every request, unless `refusal` says why not, and honours aborts."""

    def __init__(self, tokenizer_folder, sampling_defaults):
        model = ModelInfo("llama", ("LlamaForCausalLM",), 49152, (7,), 1, 2, sampling_defaults, "bfloat16", 1000)
        self.info = EngineInfo(
            model, Limits(4096, (PoolSpec(4096),), 4, 512, max_adapters=2), tokenizer_folder, "cpu", "cpu", 1000
        )
        self.failure = None
        self.refusal = None
        self.submits = []
        self.live = {}
        self.unpinned = []
        self.refused = []  # each `RefusedReq`
        self.expected = {}  # the bootstraps of each `ExpectReq` that is still in effect
        self.calls = []  # the control calls
        self.reply_to = lambda call: (True, "Done.")  # the fields of a call's reply; None leaves it to `answer`
        self.snapshot = IDLE  # what control calls publish

    def launch(self, args, deliver):
        self.args, self.deliver = args, deliver
        deliver(EngineUpdate(IDLE, [], [], []))
        return self

    def send(self, message):
        if isinstance(message, SubmitReq):
            self.submits.append(message.requests)
            for request in message.requests:
                self.live[request.rid] = request
                if self.refusal and (reason := self.refusal(request)):
                    self.emit(request.rid, [], reason)
                else:
                    self.deliver(EngineUpdate(IDLE, [request.serial], [], []))
        elif isinstance(message, AbortReq):
            for request in [*self.live.values()]:
                if message.matches(request.rid, request.parents):
                    self.emit(request.rid, [], message.reason)
        elif isinstance(message, UnpinReq):
            self.unpinned.append(message.pin)
        elif isinstance(message, RefusedReq):
            self.refused.append(message)
        elif isinstance(message, ExpectReq) and message.bootstraps:
            self.expected[message.number] = message.bootstraps
        elif isinstance(message, ExpectReq):
            del self.expected[message.number]
        elif isinstance(message, ListRequestsReq):
            self.answer(message, True, "", msgspec.msgpack.encode(dict.fromkeys(ListKind, ListContents(0, []))))
        elif isinstance(message, ControlCall):
            self.calls.append(message)
            if reply := self.reply_to(message):
                self.answer(message, *reply)

    def answer(self, call, *reply):
        self.deliver(EngineUpdate(self.snapshot, [], [], [ControlReply(call.call, *reply)]))

    def emit(self, rid, tokens, reason=None, **fields):
        """`reason` may be a whole `FinishInfo`."""
        request = self.live.pop(rid) if reason else self.live[rid]
        plain = reason and not isinstance(reason, FinishInfo)
        finish_info = FinishInfo(reason, [WeightSpan("default", 0, 0)], Timings(0, 0, 0)) if plain else reason
        self.deliver(
            EngineUpdate(
                IDLE,
                [],
                [RequestOutput(request.serial, tokens, "default", 0, 0, finish_info=finish_info, **fields)],
                [],
            )
        )

    def close(self):
        pass


def scripted_service(tokenizer_folder, model_defaults=None, **args):
    """Returns a service and its scripted engine. Call it on a running loop."""
    engine = ScriptedEngine(tokenizer_folder, model_defaults or {})
    return Service(build_args(model_path="scripted", **args), asyncio.get_running_loop(), engine.launch), engine


def scripted_replicas(tokenizer_folder, count, **args):
    engines = [ScriptedEngine(tokenizer_folder, {}) for _ in range(count)]

    def launch(own_args, deliver):
        return engines[own_args.base_gpu_id // own_args.tp_size].launch(own_args, deliver)

    return Service(
        build_args(model_path="scripted", dp_size=count, **args), asyncio.get_running_loop(), launch
    ), engines


async def settle(condition):
    while not condition():
        await asyncio.sleep(0)
