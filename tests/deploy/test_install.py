"""The package, built from the last commit and installed as a user would, outside the checkout."""

import os
import platform
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.deploy.files import ROOT, docker_stages, run
from tests.support.server import Server

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

MAX_MIB = 300
GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
JUNK = [".env", "model.gguf", "src/headrace/_native.stale.so", "src/headrace/__pycache__/stale.pyc"]


@pytest.fixture(scope="module", autouse=True)
def outside(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("elsewhere"))
        for name in ("PYTHONPATH", "CXXFLAGS", "MAKEFLAGS", "OPENBLAS_CORETYPE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, folder)
    for name in JUNK:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.fixture(scope="module")
def image(clone, tmp_path_factory):
    """The Dockerfile's steps that build a wheel and install it, replayed in a folder that stands for the root."""
    root = tmp_path_factory.mktemp("image")
    (root / "source").mkdir()
    lines = (clone / ".dockerignore").read_text().splitlines()
    run("cp", "-R", *(clone / line[1:] for line in lines if line.startswith("!")), root / "source")
    for pattern in (line for line in lines if line.startswith("**")):
        run("rm", "-r", *(root / "source").glob(pattern))
    env = os.environ | {"PATH": f"{new_environment(root / 'base')}/bin:{os.defpath}"}
    for keyword, text in docker_stages()["build-cpu"]:
        if keyword == "RUN" and not text.startswith("apt-get"):
            run("sh", "-c", text.replace(" /", f" {root}/"), cwd=root / "source", env=env)
    return root


@pytest.fixture(scope="module")
def sdist(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, clone)
    return next(folder.iterdir())


@pytest.fixture(scope="module", params=["wheel", "sdist", "git"])
def environment(request, tmp_path_factory):
    if request.param == "wheel":
        return request.getfixturevalue("image") / "opt/headrace"
    folder = new_environment(tmp_path_factory.mktemp(request.param))
    if request.param == "sdist":
        run(folder / "bin/pip", "install", request.getfixturevalue("sdist"))
    else:
        url = f"git+{request.getfixturevalue('clone').as_uri()}"
        run(folder / "bin/pip", "install", url, env=os.environ | {"CXXFLAGS": "-march=native"})
    return folder


def new_environment(folder):
    run(sys.executable, "-m", "venv", folder)
    return folder


def tracked(clone, *paths):
    return {name for name in run("git", "ls-files", *paths, cwd=clone).splitlines() if "/." not in name}


def test_the_package_serves_and_stops_cleanly(environment, tiny_model):
    with Server(tiny_model, "--max-total-tokens", 4096, program=[environment / "bin/headrace"]) as server:
        chat = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 4}
        assert server.post("/v1/chat/completions", chat).json()["usage"]["completion_tokens"] > 0
        server.assert_healthy()
    assert server.process.returncode == 0


def test_the_package_is_small_and_knows_its_version(environment):
    mebibytes = int(run("du", "-sm", environment).split()[0])
    print(f"{mebibytes} MiB")
    assert mebibytes < MAX_MIB
    (record,) = environment.glob("lib/*/site-packages/headrace-*.dist-info")
    assert run(environment / "bin/headrace", "--version").split() == record.stem.split("-")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates older x86-64 processors")
def test_the_package_runs_on_processors_older_than_its_builder(environment, tiny_model):
    """Nehalem, which has no AVX, is the oldest that NumPy takes. Headrace's own module needs only SSE2."""
    python = environment / "bin/python"
    sets = "from headrace import _native; print(*_native.instruction_sets())"
    assert run("qemu-x86_64", "-cpu", "qemu64", python, "-c", sets).split() == ["portable"]
    for processor in ("Nehalem", "Haswell"):
        program = ["qemu-x86_64", "-cpu", processor, python, "-m", "headrace"]
        with Server(tiny_model, "--max-total-tokens", 4096, "--quantization", "int8", program=program) as server:
            assert len(server.generate(text="One, two,", sampling_params=GREEDY)["output_ids"]) == 4


def test_a_checker_sees_the_types(image, tmp_path):
    lines = ["import headrace", "engine = headrace.Engine(model_path='m')", "engine.close_session(7)", "headrace.Engin"]
    (tmp_path / "user.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--strict", "--python-executable", image / "opt/headrace/bin/python"]
    report = subprocess.run([*command, "user.py"], cwd=tmp_path, capture_output=True, text=True).stdout
    errors = [(line.split(":")[1], line.split()[-1]) for line in report.splitlines() if ": error:" in line]
    assert errors == [("3", "[arg-type]"), ("4", "[attr-defined]")], report


def test_the_wheel_holds_every_file_of_the_package_and_one_module(image, clone):
    with zipfile.ZipFile(next((image / "wheels").iterdir())) as wheel:
        names = {f"src/{name}" for name in wheel.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    (module,) = names ^ tracked(clone, "src")
    assert module.startswith("src/headrace/_native.cpython")


def test_the_sdist_holds_the_sources_and_nothing_else(sdist, clone):
    with tarfile.open(sdist) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    assert names == tracked(clone, "src", "native", "LICENSE", "README.md", "pyproject.toml") | {"PKG-INFO"}
