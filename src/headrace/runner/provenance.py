"""Hashes of everything that determines the exact values of a model's KV.

Disaggregation and HiCache compare these hashes, so that they never use KV that was computed in another way.
"""

import platform
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final

import msgspec
import numpy as np

from headrace.backends.backend import Accelerator, Backend
from headrace.backends.ops import HostMatrix, LoraWeights, WeightChange
from headrace.config.model_args import ModelArgs
from headrace.core.info import ModelInfo
from headrace.models.config import ModelConfig
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.models.weights.parameters import Parameter
from headrace.models.weights.tensors import Tensors

_FLAGS: Final = ("dtype", "quantization", "kv_cache_dtype", "tp_size", "nnodes")


def _digest(value: object) -> bytes:
    """Hashes plain data, which may hold arrays at any depth."""
    return sha256(msgspec.msgpack.encode(value, enc_hook=_array, order="sorted")).digest()


def _array(values: Any) -> tuple[str, tuple[int, ...], bytes]:
    raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return str(values.dtype), values.shape, sha256(raw.data).digest()


class DigestedTensors:
    """Wraps a checkpoint's `Tensors`, and hashes each tensor as it is read.

    Reading the files again later would not do, because they might hold other weights by then.
    """

    def __init__(self, tensors: Tensors) -> None:
        self.digests: dict[str, bytes] = {}
        self._tensors = tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tensors, name)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: tuple[int, ...]) -> HostMatrix:
        values = self._tensors.read(name, shape)
        self.digests[name] = _digest(values)
        return values


def launch_digest(
    args: ModelArgs, backend: Backend, config: ModelConfig, info: ModelInfo, tensors: DigestedTensors
) -> str:
    """Hashes the build, machine, flags and weights. Threads and limits do not affect results, so they are left out."""
    libraries = ["numpy", "torch", "triton"] if isinstance(backend, Accelerator) else ["numpy"]
    machine = [platform.machine(), platform.libc_ver(), getattr(backend, "instruction_set", backend.description)]
    flags = [getattr(args, flag) for flag in _FLAGS]
    model = [config.architecture, info, tensors.digests]
    return _digest([_code(), list(map(version, libraries)), machine, flags, model]).hex()


def _code() -> list[bytes]:
    """Hashes this build's files, since a kernel may change while the version number stays the same."""
    native = find_spec("headrace._native")
    files = [
        *sorted(Path(__file__).parents[1].rglob("*.py")),
        *([Path(native.origin)] if native and native.origin else []),
    ]
    return [sha256(file.read_bytes()).digest() for file in files]


class Provenance:
    """Keeps hashes of the weights and adapters as they change after launch.

    HiCache uses `digest`, which also covers the build and the machine. Disaggregation uses `weights`, which covers only
    the tensors. Hashing is slow, so an update's tensors are hashed only if one of these features is on.
    """

    def __init__(self, launch: str, parameters: Mapping[str, Parameter]) -> None:
        self._hashes_updates = bool(launch)
        self._launch = launch
        self._parameters = parameters
        self._checkpoint: dict[Parameter, bytes] = {}
        self._updates: dict[Parameter, bytes] = {}
        self._adapters: defaultdict[int, dict[str, bytes]] = defaultdict(dict)
        self._cached_digest: bytes | None = None

    def digest(self) -> bytes:
        """Returns a hash of the launch digest and of every weight update since."""
        if self._cached_digest is None:
            updates = {
                name: self._updates[parameter]
                for name, parameter in self._parameters.items()
                if parameter in self._updates
            }
            self._cached_digest = _digest([self._launch, updates])
        return self._cached_digest

    def hash_checkpoint(self, args: ModelArgs) -> None:
        """Hashes the checkpoint for `weights`. Call it at launch.

        It reads the files again, because under tensor parallelism no rank holds all of a sharded tensor.
        """
        tensors, self._hashes_updates = open_checkpoint(args).open_tensors(), True
        for name, parameter in self._parameters.items():
            # Tied weights are one parameter, which the checkpoint may hold under only one of its names.
            if name in tensors and parameter not in self._checkpoint:
                self._checkpoint[parameter] = _digest(tensors.read(name, parameter.shape))

    def weights(self) -> bytes:
        """Returns a digest of the tensors alone, which is the same on any machine and for any number of ranks."""
        latest = self._checkpoint | self._updates
        return _digest({name: latest.get(parameter) for name, parameter in self._parameters.items()})

    def adapter(self, slot: int) -> bytes:
        return _digest(self._adapters[slot]) if slot else b""

    def prepare_update(self, parameter: Parameter, values: HostMatrix) -> WeightChange:
        """Returns a function that records a weight update. Call it together with the backend's change."""
        return partial(self._replace, parameter, _digest(values) if self._hashes_updates else b"")

    def prepare_lora(self, slot: int, modules: Sequence[str], parts: Sequence[LoraWeights | None]) -> WeightChange:
        """Returns a function that records a LoRA adapter's weights. Call it together with the backend's change."""
        return partial(self._adapters[slot].update, dict(zip(modules, map(_digest, parts), strict=True)))

    def _replace(self, parameter: Parameter, digest: bytes) -> None:
        self._updates[parameter], self._cached_digest = digest, None
