"""SGLang's environment variables that change a result."""

import subprocess

import pytest

from headrace import Engine
from headrace.config import sglang_variables
from headrace.config.flags import parse_launch_args
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from tests.support.server import TIMEOUT, serve_command

MODEL = {"model_path": "m"}


@pytest.mark.parametrize(("name", "neutral"), sglang_variables.UNSUPPORTED.items())
def test_an_unsupported_variable_stops_the_launch_unless_it_asks_for_nothing(monkeypatch, name, neutral):
    for value in ("", *map(str.upper, neutral)):
        monkeypatch.setenv(name, value)
        assert parse_launch_args(MODEL) == ModelArgs(**MODEL)
    monkeypatch.setenv(name, "1")
    with pytest.raises(LaunchError, match=name):
        parse_launch_args(MODEL)


def test_a_server_does_not_start_with_original_logprobs(monkeypatch, tiny_model):
    monkeypatch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", "1")
    launch = subprocess.run(serve_command(tiny_model, "--port", 0), capture_output=True, text=True, timeout=TIMEOUT)
    assert launch.returncode != 0 and "SGLANG_RETURN_ORIGINAL_LOGPROB" in launch.stderr


def test_deterministic_inference_follows_its_variable(monkeypatch):
    monkeypatch.setenv(sglang_variables.DETERMINISTIC, "True")
    assert parse_launch_args(MODEL).enable_deterministic_inference
    monkeypatch.setenv(sglang_variables.DETERMINISTIC, "maybe")
    with pytest.raises(LaunchError, match=sglang_variables.DETERMINISTIC):
        parse_launch_args(MODEL)


def test_the_limit_on_new_tokens_caps_every_length(monkeypatch, tiny_model):
    monkeypatch.setenv(sglang_variables.MAX_NEW_TOKENS_LIMIT, "3")
    lengths = [{"max_new_tokens": 2}, {"max_new_tokens": None}, {"max_new_tokens": 10**6, "min_new_tokens": 9}]
    with Engine(model_path=tiny_model) as engine:
        replies = engine.generate(["a"] * 3, [length | {"ignore_eos": True} for length in lengths])
    assert [len(reply["output_ids"]) for reply in replies] == [2, 3, 3]
    monkeypatch.setenv(sglang_variables.MAX_NEW_TOKENS_LIMIT, "many")
    with pytest.raises(LaunchError, match=sglang_variables.MAX_NEW_TOKENS_LIMIT):
        sglang_variables.max_new_tokens_limit()
