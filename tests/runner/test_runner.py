import logging

import numpy as np
import pytest

from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import LogitEdits, PromptLogprobsRequest, ScheduledRequest
from headrace.runner.host import usable_threads
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint
from tests.support.plans import generate, load, run

CONFIG = TINY_LLAMA | {"vocab_size": 301}
POISON = 300  # its embedding is NaN
PROMPT = list(range(10, 50))
TOP = LogprobOptions(top=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    weights = random_weights(CONFIG)
    weights["model.embed_tokens.weight"][POISON] = np.nan
    return write_checkpoint(tmp_path_factory.mktemp("model"), CONFIG, weights)


@pytest.fixture(params=["reference", "cpu"])
def runner(folder, request):
    return load(folder, request.param)[0]


def test_a_mixed_step_gives_each_request_what_it_gets_alone(runner):
    scored, generated = generate(runner, PROMPT, 1)
    result = run(
        runner,
        ScheduledRequest(3, 1, 0, PROMPT[:32], ([9, 4],), None),
        ScheduledRequest(1, 2, 0, [5, 6, 7], ([1],), Sampler()),
        ScheduledRequest(
            2, 3, 32, PROMPT[32:], ([9, 4, 7],), Sampler(), TOP, prompt_logprobs=PromptLogprobsRequest(3, PROMPT[36:])
        ),
    )
    assert result.tokens == [
        [],
        run(runner, ScheduledRequest(0, 4, 0, [5, 6, 7], ([2],), Sampler())).tokens[0],
        [generated[0].token],
    ]
    assert (result.logprobs, result.prompt_logprobs, result.errors) == ({2: generated}, {2: scored[35:]}, {})


def test_a_page_table_grows_under_one_allocation_and_is_replaced_under_the_next(runner):
    _, generated = generate(runner, PROMPT, 1)
    run(runner, ScheduledRequest(1, 1, 0, PROMPT[:16], ([5],), None))
    run(runner, ScheduledRequest(1, 1, 16, PROMPT[16:32], ([5, 6],), None))
    run(runner, ScheduledRequest(1, 2, 0, [1] * 40, ([20, 21, 22],), None))
    assert run(runner, ScheduledRequest(1, 3, 32, PROMPT[32:], ([5, 6, 7],), Sampler(), TOP)).logprobs == {0: generated}


def test_a_request_without_a_token_fails_alone(runner):
    _, generated = generate(runner, PROMPT, 1)
    result = run(
        runner,
        ScheduledRequest(0, 1, 0, [1, POISON], ([0],), Sampler(), TOP),
        ScheduledRequest(
            1, 2, 0, [1, POISON, 2], ([1],), None, TOP, prompt_logprobs=PromptLogprobsRequest(0, [POISON, 2])
        ),
        ScheduledRequest(2, 3, 0, [1], ([2],), Sampler(), edits=LogitEdits([], allowed=b"")),
        ScheduledRequest(3, 4, 0, PROMPT, ([3, 4, 5],), Sampler(), TOP),
    )
    assert result.errors.keys() == {0, 1, 2}
    assert (result.tokens, result.logprobs, result.prompt_logprobs) == (
        [[], [], [], [generated[0].token]],
        {3: generated},
        {},
    )


def test_the_log_says_what_was_chosen_and_why(folder, caplog):
    caplog.set_level(logging.INFO, "headrace")
    _, info = load(folder, "cpu")
    assert info.kv_bytes == 2048 * 256
    assert "Threads: {} ({})".format(*usable_threads()) in caplog.text
    assert "KV pool: 2048 tokens, up to 0.5 MiB (--max-total-tokens)" in caplog.text
    assert "Context: 4096 tokens (the model's)" in caplog.text
    assert "Instruction set: " in caplog.text
    assert "3 threads" in load(folder, "cpu", threads=3)[1].accelerator
    assert "Threads: 3 (--threads)" in caplog.text
