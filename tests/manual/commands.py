"""Checks a command without running it: against the parser, Makefile or file that it names."""

import argparse
import ast
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from string import Template
from unittest.mock import patch

from headrace.cli.arguments import read_options
from headrace.cli.bench_arguments import read_arguments as read_bench_arguments
from headrace.cli.main import USAGE
from headrace.config.flags import parse_launch_args
from tests.deploy.files import docker_stages, entrypoint
from tests.manual.pages import ROOT


def split_script(script):
    """Splits a script into commands. Bash decides where each ends, since quotes and here-documents span lines."""
    command = ""
    for line in script.splitlines(keepends=True):
        command += line
        syntax = subprocess.run(["bash", "-n"], input=command, capture_output=True, text=True)
        if not syntax.stderr and not line.endswith("\\\n"):
            if command.strip() and not command.startswith("#"):
                yield command
            command = ""
    assert not command, f"unfinished: {command}"


def words_of(command, variables):
    """Returns the words of a pipeline's last command. Its variable assignments go into `variables`."""
    head = command.replace("\\\n", " ").partition("<<")[0]
    words = shlex.split(Template(head).safe_substitute(variables), comments=True)
    while "|" in words and words[0] != "curl":
        words = words[words.index("|") + 1 :]
    words = words[: next((at for at, word in enumerate(words) if word in ("&", "<", ">", ">>")), None)]
    while words and (words[0] in ("export", "exec") or re.match(r"[A-Z_]+=", words[0])):
        name, _, variables[name] = words.pop(0).partition("=")
    return words


def launch_args(words):
    return parse_launch_args(read_options(["MODEL" if word == "..." else word for word in words]))


def check(words):
    if "&&" in words:
        check(words[: words.index("&&")])
        check(words[words.index("&&") + 1 :])
    elif words == [".ci/run"]:
        assert os.access(ROOT / words[0], os.X_OK)
    elif words:
        program = Path(words[0]).name
        assert program in CHECKS, f"{__file__} has no check for `{program}`"
        CHECKS[program](words[1:])


def _headrace(words):
    match words:
        case ["--version" | "--help"] | [_] | [_, "--help"]:
            assert words == ["--help"] or f"headrace {words[0]}" in USAGE
        case ["serve" | "inspect", *flags]:
            launch_args(flags)
        case ["bench", *flags]:
            read_bench_arguments(flags)
        case _:
            raise AssertionError(f"{__file__} has no check for `headrace {words[0]}`")


def _make(words):
    # An outer `make test ARGS=...` passes its variables down through the environment.
    command = ["make", "--dry-run", *words]
    plan = subprocess.run(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
    assert plan.returncode == 0, plan.stderr
    for line in plan.stdout.splitlines():
        if re.search(r"bin/headrace |bin/python -m benchmarks", line):
            check(words_of(line, {}))


def _pip(words):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    pinned = "".join(path.read_text() for path in ROOT.glob("requirements-*.txt"))
    assert words[0] in ("install", "wheel")
    for word in (word for word in words[1:] if not word.startswith("-")):
        source, _, wanted = word.removesuffix("]").partition("[")
        assert set(filter(None, wanted.split(","))) <= set(extras), f"no such extra: {word}"
        assert source in (".", "dist") or "/" in source or f"\n{source}==" in pinned, f"not ours to offer: {word}"


class _ParsedError(Exception):
    pass


def _python(words):
    match words:
        case ["-m", "venv", _] | ["-m", "sglang.launch_server"]:
            pass
        case ["-m", "pip", *rest]:
            _pip(rest)
        case ["-m", "headrace", *rest]:
            _headrace(rest)
        case ["-m", module, *rest]:
            path = ROOT / module.replace(".", "/")
            _script(path / "__main__.py" if path.is_dir() else path.with_suffix(".py"), rest)
        case [path, *rest]:
            _script(ROOT / path, rest)


def _script(path, words):
    """Runs a script only as far as its argument parser. Flags that it passes on must be valid server flags."""
    source = path.read_text()
    if not words or "argparse" not in source:
        mains = [node.args.args for node in ast.parse(source).body if getattr(node, "name", "") == "main"]
        assert "__main__" in source and ("*sys.argv" not in source or len(words) <= len(mains[0]))
        return
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(parser, *_):
        if others := parse(parser, words)[1]:
            assert "parse_known_args" in source, f"unknown to {path.name}: {others}"
            launch_args(["MODEL", *others])
        raise _ParsedError

    with patch.object(argparse.ArgumentParser, "parse_known_args", parse_and_stop), patch.object(sys, "argv", [path]):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except _ParsedError:
            return
    raise AssertionError(f"{path.name} read no arguments")


def _docker(words):
    if words[0] == "build":
        assert words[-1] == "." and ("--target" not in words or words[words.index("--target") + 1] in docker_stages())
    else:
        image = next(at for at, word in enumerate(words) if word.removeprefix("headrace:") in docker_stages())
        assert words[0] == "run"
        launch_args([*entrypoint()[2:], *words[image + 1 :]])


def _names_our_files(words):
    paths = re.findall(r"\b(?:deploy|tests|src|native|docs)/[\w./-]*", " ".join(words))
    assert [path for path in paths if not (ROOT / path).exists()] == []


CHECKS = {
    "headrace": _headrace,
    "make": _make,
    "pip": _pip,
    "python": _python,
    "python3": _python,
    "docker": _docker,
    **dict.fromkeys(["kubectl", "helm", "prometheus", "pytest", "git", "cd", "source"], _names_our_files),
}
