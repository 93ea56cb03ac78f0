import json
import os
import re
import subprocess
import sys

import pytest

# Runs the real command around a `serve` whose body the test supplies.
WITH_SERVE = """
import json, logging, os, signal, sys, types
from headrace.cli.main import main
from headrace.core.errors import LaunchError

def serve(args):
    {body}

sys.modules["headrace.api.server"] = types.SimpleNamespace(serve=serve)
sys.exit(main())
"""


def python(*words, **options):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, **options)


def serve_with(body, *words, **options):
    return python("-c", WITH_SERVE.format(body=body), "serve", "--model", "m", *words, **options)


def test_version():
    assert re.fullmatch(r"headrace \d+\.\d+\.\d+\S*\n", python("-m", "headrace", "--version").stdout)


@pytest.mark.parametrize("words", [[], ["serve", "--nonsense", "--help"], ["chat", "m", "-h"], ["batch", "--help"]])
def test_help_loads_no_heavy_library(words):
    done = python("-X", "importtime", "-m", "headrace", *words)
    assert (done.returncode, done.stdout.split()[:3]) == (0, ["usage:", "headrace", [*words, "serve"][0]])
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "msgspec" in imported
    assert not imported & {"numpy", "tokenizers", "jinja2", "yaml", "uvicorn", "huggingface_hub", "httpx2", "rich"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["sevre"], "not a command"),
        (["serve"], "--model-path"),
        (["serve", "--prot"], "--port"),
        (["chat"], "Name a model or a server"),
        (["chat", "localhost:30000"], "http://localhost:30000"),
        (["chat", "http://127.0.0.1:30000", "--dtype=half"], "'--dtype' has no meaning"),
        (["chat", "m", "--disaggregation-mode", "decode"], "Only `headrace serve`"),
        (["batch", "m", "-i", "absent.jsonl"], "required: -o"),
        (["batch", "m", "-i", "absent.jsonl", "-o", "absent/out"], "Cannot read absent.jsonl: No such file"),
    ],
)
def test_a_mistake_is_one_line_and_a_failure(words, cause):
    done = python("-m", "headrace", *words)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(f"headrace: .*{cause}.*\n", done.stderr)


def test_a_launch_error_is_one_line():
    done = serve_with(r"raise LaunchError('no\nweights')")
    assert (done.returncode, done.stderr) == (1, "headrace: no weights\n")


def test_ctrl_c_is_quiet():
    done = serve_with("signal.raise_signal(signal.SIGINT)")
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.parametrize(("level", "expected"), [("debug", ["headrace.engine"]), ("warning", [])])
def test_only_headrace_logs_below_warning(level, expected):
    body = "[logging.getLogger(name).info(name) for name in ('headrace.engine', 'httpx')]"
    lines = serve_with(body, "--log-level", level).stderr.splitlines()
    assert [line.split()[-1] for line in lines] == expected


def test_libraries_are_told_to_start_no_thread_pools():
    names = ["OPENBLAS_NUM_THREADS", "TOKENIZERS_PARALLELISM"]
    environment = {name: value for name, value in os.environ.items() if name not in names}
    done = serve_with(f"print(json.dumps(['numpy' in sys.modules, *map(os.getenv, {names})]))", env=environment)
    assert json.loads(done.stdout) == [False, "1", "false"]
