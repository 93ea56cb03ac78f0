"""What `make` would do and say, in a scratch copy. Nothing is installed."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


@pytest.fixture
def project(tmp_path):
    for name in ("Makefile", "pyproject.toml", "requirements-dev.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "src").mkdir()
    (tmp_path / "native").mkdir()
    (tmp_path / "native/kernel.cpp").touch()
    return tmp_path


def make(project, *words):
    # An outer `make test ARGS=...` passes its variables down through the environment.
    done = subprocess.run(["make", *words], cwd=project, env={"PATH": os.environ["PATH"]}, capture_output=True)
    return done.returncode, (done.stdout + done.stderr).decode()


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_serving_installs_no_development_dependency(project):
    _, commands = make(project, "--dry-run", "serve", "ARGS=--port 1")
    assert 'serve --model-path "HuggingFaceTB/SmolLM2-360M-Instruct" --port 1' in commands
    assert "--editable" in commands
    assert "--requirement" not in commands


def test_only_a_change_reinstalls(project):
    script(project / ".venv/bin/pip", "")
    stamp = project / ".venv/.installed"
    stamp.touch()
    assert "pip" not in make(project, "--dry-run", "serve")[1]
    os.utime(project / "native/kernel.cpp", (0, stamp.stat().st_mtime + 2))
    assert "--editable" in make(project, "--dry-run", "serve")[1]


def test_a_missing_python_is_named(project):
    status, output = make(project, "install", "PYTHON=no-such-python")
    assert status and "Python 3.11 or newer" in output


def test_a_missing_venv_module_is_named(project):
    python = script(project / "python", f'case "$2" in *ensurepip*) exit 1;; esac; exec "{sys.executable}" "$@"')
    status, output = make(project, "install", f"PYTHON={python}")
    assert status and "python3-venv" in output


@pytest.mark.parametrize(("compiler", "advice"), [("no-such-compiler", "C++ compiler"), ("sh", "python3-dev")])
def test_a_missing_compiler_or_header_is_named(project, compiler, advice):
    script(project / ".venv/bin/pip", "")
    script(project / ".venv/bin/python", "echo /no/such/include")
    status, output = make(project, "install", f"CXX={compiler}")
    assert status and advice in output


def test_every_dependency_is_pinned_to_a_version_that_it_allows():
    lines = (ROOT / "requirements-dev.txt").read_text().splitlines()
    pins = dict(line.partition(";")[0].split("==") for line in lines if line and not line.startswith("#"))
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for wanted in map(Requirement, settings["project"]["dependencies"] + settings["build-system"]["requires"]):
        assert pins[canonicalize_name(wanted.name)] in wanted.specifier


def test_a_plain_install_takes_no_major_version_that_is_untested():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for wanted in map(Requirement, settings["project"]["dependencies"]):
        assert any(bound.operator == "<" for bound in wanted.specifier), wanted
