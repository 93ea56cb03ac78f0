"""Resolves `--device` without importing torch or starting CUDA, so that the front-end process can call it."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Final, Literal

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError

# A container has device files only for the GPUs that it was given. WSL has none, and mounts the driver instead.
_GPU_FILE_PATTERNS: Final = ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so.1")


def resolve_device(args: ModelArgs, root: Path = Path("/")) -> Literal["cpu", "cuda"]:
    if args.device == "cpu":
        return "cpu"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    if hidden or not any(any(root.glob(pattern)) for pattern in _GPU_FILE_PATTERNS):
        if args.device == "cuda":
            cause = "CUDA_VISIBLE_DEVICES hides every GPU" if hidden else "no NVIDIA GPU with a loaded driver was found"
            raise LaunchError(f"--device cuda: {cause}; use --device cpu to run without one")
        return "cpu"
    if missing := [package for package in ("torch", "triton") if find_spec(package) is None]:
        raise LaunchError(
            f"this machine has an NVIDIA GPU, but Python lacks {' and '.join(missing)}: "
            "run pip install '.[cuda]' in Headrace's folder, or use --device cpu"
        )
    return "cuda"
