import asyncio
import logging
import os
import select
import signal
import subprocess
import sys

import pytest

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError, RequestError
from headrace.engine.launch import launch_in_thread
from headrace.engine.process import ProcessEngine
from headrace.service.protocol.call import Call, LogprobRequest, Prompt
from headrace.service.protocol.weight_requests import DiskUpdate
from headrace.service.service import Service
from tests.support.checkpoints import write_tiny_llama

ENDLESS = {"max_new_tokens": 4000, "ignore_eos": True}


def with_service(args, scenario, launch=ProcessEngine):
    engines = []

    async def run():
        service = Service(args, asyncio.get_running_loop(), lambda *given: engines.append(launch(*given)) or engines[0])
        try:
            return await scenario(service, engines[0])
        finally:
            service.close()

    return asyncio.run(run())


def call(sampling, **fields):
    return Call(prompts=[Prompt(source="Once upon a time", sampling=sampling, **fields)], stream=True)


def test_gives_the_answers_of_a_thread_and_logs_through_the_front_end(tiny_model, caplog):
    sampling = {"sampling_seed": 3, "n": 2, "max_new_tokens": 40, "stop": "e", "logit_bias": {"7": -1.0}}

    async def answer(service, _):
        generation = await service.submit(call(sampling, logprobs=LogprobRequest(enabled=True, top=2, start=0)))
        deltas = await generation.result()
        assert (await service.flush_cache()).success
        return [(d.text, d.logprobs, d.sample.prompt_logprobs, d.sample.finish_info.reason) for d in deltas]

    args = ModelArgs(model_path=tiny_model)
    with caplog.at_level(logging.INFO):
        in_a_process = with_service(args, answer)
    assert "KV pool" in caplog.text
    assert in_a_process == with_service(args, answer, launch_in_thread)


def test_takes_new_weights(tiny_model, tmp_path):
    new = str(write_tiny_llama(tmp_path, seed=1))

    async def answer(service, _):
        (delta,) = await (await service.submit(call({"temperature": 0, "max_new_tokens": 8}))).result()
        return delta.text

    async def update_and_answer(service, engine):
        before = await answer(service, engine)
        assert (await service.weights.from_disk(DiskUpdate(model_path=new))).success
        after = await answer(service, engine)
        assert after != before
        return after

    updated = with_service(ModelArgs(model_path=tiny_model), update_and_answer)
    assert updated == with_service(ModelArgs(model_path=new), answer, launch_in_thread)


def test_a_refused_launch_keeps_its_message(tiny_model):
    with pytest.raises(LaunchError, match="less than one page"):
        ProcessEngine(ModelArgs(model_path=tiny_model, max_total_tokens=3), print)


def test_a_process_that_dies_while_loading_is_a_launch_error(tiny_model):
    with pytest.raises(LaunchError, match="killed by signal 9"):
        ProcessEngine(ModelArgs(model_path=tiny_model), print, ("sh", "-c", "kill -9 $$"))


def test_if_the_engine_dies_every_client_gets_an_error_and_health_fails(tiny_model):
    async def kill_it(service, engine):
        generations = [await service.submit(call(ENDLESS)) for _ in range(3)]
        await generations[0].read()
        engine.process.send_signal(signal.SIGKILL)
        for generation in generations:
            with pytest.raises(RequestError, match="killed by signal 9") as caught:
                await generation.result()
            assert caught.value.status == 500
        return service.failure

    failure = with_service(ModelArgs(model_path=tiny_model, max_running_requests=1), kill_it)
    assert failure == "The engine's process was killed by signal 9."


def test_the_engine_serves_on_after_a_supervisors_sigterm(tiny_model):
    async def signal_it(service, engine):
        engine.process.terminate()
        generation = await service.submit(call({"max_new_tokens": 5, "ignore_eos": True}))
        return (await generation.result())[0].tokens

    assert len(with_service(ModelArgs(model_path=tiny_model), signal_it)) == 5


def test_the_engine_exits_if_the_front_end_dies(tiny_model):
    script = f"""
import os
from headrace.config.model_args import ModelArgs
from headrace.engine.process import ProcessEngine
ProcessEngine(ModelArgs(model_path={tiny_model!r}), lambda update: None)
os.kill(os.getpid(), 9)
"""
    # The engine inherits this pipe, so it closes only when both processes are gone.
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as front_end:
        assert front_end.wait() == -signal.SIGKILL
        assert select.select([front_end.stdout], [], [], 60)[0]
        assert os.read(front_end.stdout.fileno(), 1) == b""
