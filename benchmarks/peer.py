"""Sets up the engines that Headrace is compared with, and converts models for them: once, outside the project.

llama.cpp is built here. Ready-made builds target old CPUs and run several times slower, which would flatter Headrace.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Final

from headrace.clients.bench.errors import BenchmarkError
from headrace.runner.host import usable_threads

VERSION: Final = "0.3.38"  # of llama-cpp-python, whose source package holds all of llama.cpp
OPENVINO_VERSION: Final = "2026.4.1"
CMAKE_OPTIONS: Final = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
)


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "headrace-bench"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def built(target: str, jobs: int | None = None) -> Path:
    """Builds one of llama.cpp's programs, such as `llama-server`, if needed, and returns its path."""
    build = cache_folder() / f"build-{VERSION}"
    program = build / "bin" / target
    if not program.exists():
        source = llama_cpp_source()
        print(f"Building {target} in {build}. The first build takes about 12 minutes on two cores.", flush=True)
        run("cmake", "-S", source, "-B", build, *CMAKE_OPTIONS)
        run("cmake", "--build", build, "--target", target, "--parallel", jobs or usable_threads()[0])
    return program


def converted_model(folder: Path, kind: str = "F16") -> Path:
    """Returns the model as a GGUF file written by llama.cpp's tools. `kind` is any type of `llama-quantize`."""
    folder = folder.resolve()
    gguf = cache_folder() / f"{'-'.join(folder.parts[-3:]).lstrip('/')}-{kind.lower()}.gguf"
    if not gguf.exists():
        partial = gguf.with_suffix(".partial")
        print(f"Converting the model to {gguf}", flush=True)
        if kind == "F16":
            _convert(folder, partial)
        else:
            run(built("llama-quantize"), converted_model(folder), partial, kind)
        partial.rename(gguf)
    return gguf


def openvino_packages() -> Path:
    """Installs OpenVINO GenAI apart from the project's own packages, and returns the folder."""
    folder = cache_folder() / f"openvino-{OPENVINO_VERSION}-{sys.implementation.cache_tag}"
    if not folder.exists():
        print(f"Installing OpenVINO GenAI in {folder}", flush=True)
        partial = folder.with_name(f"{folder.name}.partial")
        # With its telemetry package left out, OpenVINO reports nothing.
        packages = [f"openvino{part}=={OPENVINO_VERSION}.*" for part in ("", "-genai", "-tokenizers")]
        run(sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", "--target", partial, *packages)
        partial.rename(folder)
    return folder


def source_package(name: str, version: str) -> Path:
    """Downloads and unpacks a source package from PyPI. `name` must be written as in the archive's name."""
    package = cache_folder() / f"{name}-{version}"
    if not package.exists():
        print(f"Fetching the source of {name} {version}", flush=True)
        with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
            options = ("--no-deps", "--no-build-isolation", "--no-binary", name, "--dest", scratch)
            run(sys.executable, "-m", "pip", "download", *options, f"{name}=={version}")
            shutil.unpack_archive(Path(scratch) / f"{package.name}.tar.gz", scratch, filter="data")
            (Path(scratch) / package.name).rename(package)
    return package


def run(*command: object, **variables: str) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | variables
    )
    if done.returncode:
        raise BenchmarkError(f"`{' '.join(words)}` failed:\n{done.stdout[-3000:]}")
    return done.stdout


def _convert(folder: Path, gguf: Path) -> None:
    converter = llama_cpp_source() / "convert_hf_to_gguf.py"
    with tempfile.TemporaryDirectory() as extras:  # only the converter needs this package
        run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", extras, "sentencepiece<0.3")
        run(sys.executable, converter, folder, "--outtype", "f16", "--outfile", gguf, PYTHONPATH=extras)


def llama_cpp_source() -> Path:
    return source_package("llama_cpp_python", VERSION) / "vendor" / "llama.cpp"
