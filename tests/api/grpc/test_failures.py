"""Failures that a real engine does not give on demand."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager

import grpc
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from msgspec.structs import replace
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from headrace.api.body_budget import BodyBudget
from headrace.api.grpc.server import GrpcServer
from headrace.core.kv_events import CacheCleared
from headrace.core.messages import Aborted, ControlReply, EngineUpdate
from headrace.service.reports import kv_feed
from tests.api.grpc.worker import ends_with, request
from tests.service.scripted import IDLE, scripted_service, settle


@asynccontextmanager
async def serving(folder):
    service, engine = scripted_service(folder)
    reserved = socket.create_server(("127.0.0.1", 0))
    address = f"127.0.0.1:{reserved.getsockname()[1]}"
    server = GrpcServer(service, reserved, BodyBudget(), max_connections=8)
    await server.start()
    try:
        async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            yield channel, engine
    finally:
        server.drop_connections()
        await server.close()


def test_a_failure_in_mid_stream_comes_after_the_tokens_before_it(tiny_model):
    async def scenario():
        async with serving(tiny_model) as (channel, engine):
            for status, code in [(500, StatusCode.INTERNAL), (503, StatusCode.UNAVAILABLE)]:
                call = SglangSchedulerStub(channel).Generate(request(request_id="a", stream=True))
                await settle(lambda: engine.live)
                engine.emit("a", [8])
                assert (await call.read()).chunk.token_ids == [8]
                engine.emit("a", [9], Aborted("It broke. " + "é" * 9000, status))
                assert (await call.read()).chunk.token_ids == [9]
                with ends_with(code, "It broke."):
                    await call.read()

    asyncio.run(scenario())


def test_health_follows_a_stuck_step_and_a_dead_engine(tiny_model):
    async def scenario():
        async with serving(tiny_model) as (channel, engine):
            watch = HealthStub(channel).Watch(HealthCheckRequest())
            assert (await watch.read()).status == HealthCheckResponse.SERVING
            engine.deliver(EngineUpdate(replace(IDLE, step_started_at=time.monotonic() - 1000), [], [], []))
            assert (await watch.read()).status == HealthCheckResponse.NOT_SERVING
            engine.deliver(EngineUpdate(IDLE, [], [], []))
            assert (await watch.read()).status == HealthCheckResponse.SERVING
            engine.failure = "It died."
            assert (await watch.read()).status == HealthCheckResponse.NOT_SERVING
            health = await SglangSchedulerStub(channel).HealthCheck(pb.HealthCheckRequest())
            assert (health.healthy, health.message) == (False, "It died.")

    asyncio.run(scenario())


def test_a_subscriber_that_falls_behind_is_told_to_start_again(tiny_model, monkeypatch):
    monkeypatch.setattr(kv_feed, "HISTORY_CHANGES", 1)

    async def scenario():
        async with serving(tiny_model) as (channel, engine):
            engine.send = lambda watch: engine.deliver(EngineUpdate(IDLE, [], [], [ControlReply(watch.call, True, "")]))
            events = SglangSchedulerStub(channel).SubscribeKvEvents(common.SubscribeKvEventsRequest())
            await events.read()
            engine.deliver(EngineUpdate(IDLE, [], [], [], [CacheCleared()] * 2))
            with ends_with(StatusCode.DATA_LOSS, "Subscribe from 0"):
                while True:
                    assert (await events.read()).load.load_only

    asyncio.run(scenario())
