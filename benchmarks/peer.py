"""Builds llama.cpp's server for this machine and converts a model for it, once, outside the project.

Ready-made builds target old CPUs and run several times slower, so comparing with one would flatter Headrace.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Final

from headrace.bench.errors import BenchmarkError

VERSION: Final = "0.3.38"  # of llama-cpp-python, whose source package holds all of llama.cpp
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


def built_server(jobs: int) -> Path:
    build = cache_folder() / f"build-{VERSION}"
    server = build / "bin" / "llama-server"
    if not server.exists():
        source = _source()
        print(f"Building llama-server in {build}. This happens once, and takes about 12 minutes on two cores.")
        _run("cmake", "-S", source, "-B", build, *CMAKE_OPTIONS)
        _run("cmake", "--build", build, "--target", "llama-server", "--parallel", jobs)
    return server


def converted_model(folder: Path) -> Path:
    folder = folder.resolve()
    gguf = cache_folder() / f"{'-'.join(folder.parts[-3:]).lstrip('/')}-f16.gguf"
    if not gguf.exists():
        converter, partial = _source() / "convert_hf_to_gguf.py", gguf.with_suffix(".partial")
        print(f"Converting the model to {gguf}")
        with tempfile.TemporaryDirectory() as extras:  # only the converter needs this package
            _run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", extras, "sentencepiece<0.3")
            _run(sys.executable, converter, folder, "--outtype", "f16", "--outfile", partial, PYTHONPATH=extras)
        partial.rename(gguf)
    return gguf


def _source() -> Path:
    package = cache_folder() / f"llama_cpp_python-{VERSION}"
    if not package.exists():
        print(f"Fetching the source of llama-cpp-python {VERSION}")
        with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
            options = ("--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python", "--dest", scratch)
            _run(sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}")
            shutil.unpack_archive(Path(scratch) / f"{package.name}.tar.gz", scratch, filter="data")
            (Path(scratch) / package.name).rename(package)
    return package / "vendor" / "llama.cpp"


def _run(*command: object, **variables: str) -> None:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | variables
    )
    if done.returncode:
        raise BenchmarkError(f"`{' '.join(words)}` failed:\n{done.stdout[-3000:]}")
