"""Digests of all that determines the bits of a model's KV, for other workers and for the tiered cache."""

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
from headrace.config.server_args import ServerArgs
from headrace.core.info import ModelInfo
from headrace.models.config import ModelConfig
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.models.loading.parameters import Held
from headrace.models.loading.tensors import Tensors

_FLAGS: Final = ("dtype", "quantization", "kv_cache_dtype", "tp_size", "nnodes")


def _digest(value: object) -> bytes:
    """Of plain data, with arrays anywhere in it."""
    return sha256(msgspec.msgpack.encode(value, enc_hook=_array, order="sorted")).digest()


def _array(values: Any) -> tuple[str, tuple[int, ...], bytes]:
    raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return str(values.dtype), values.shape, sha256(raw.data).digest()


class DigestedTensors:
    """`Tensors` that hash what they hand out. A later look at the files might find other weights."""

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
    args: ServerArgs, backend: Backend, config: ModelConfig, info: ModelInfo, tensors: DigestedTensors
) -> str:
    """Threads and limits change no bit, so they are left out."""
    libraries = ["numpy", "torch", "triton"] if isinstance(backend, Accelerator) else ["numpy"]
    machine = [platform.machine(), platform.libc_ver(), getattr(backend, "instruction_set", backend.description)]
    flags = [getattr(args, flag) for flag in _FLAGS]
    model = [config.architecture, info, tensors.digests]
    return _digest([_code(), list(map(version, libraries)), machine, flags, model]).hex()


def _code() -> list[bytes]:
    """This build's own files, since a kernel may change while the version number stays."""
    native = find_spec("headrace._native")
    files = [
        *sorted(Path(__file__).parents[1].rglob("*.py")),
        *([Path(native.origin)] if native and native.origin else []),
    ]
    return [sha256(file.read_bytes()).digest() for file in files]


class Provenance:
    """Follows the changes since launch. A large update is hashed only where the digest is needed."""

    def __init__(self, launch: str, held: Mapping[str, Held]) -> None:
        self._hashes_updates = bool(launch)
        self._launch = launch
        self._held = held
        self._checkpoint: dict[Held, bytes] = {}
        self._updates: dict[Held, bytes] = {}
        self._adapters: defaultdict[int, dict[str, bytes]] = defaultdict(dict)
        self._whole: bytes | None = None

    def digest(self) -> bytes:
        if self._whole is None:
            updates = {name: self._updates[held] for name, held in self._held.items() if held in self._updates}
            self._whole = _digest([self._launch, updates])
        return self._whole

    def hash_checkpoint(self, args: ServerArgs) -> None:
        """Call this at launch, for `weights`. It reads the files again, as no rank holds a split tensor whole."""
        tensors, self._hashes_updates = open_checkpoint(args).open_tensors(), True
        for name, held in self._held.items():
            if name in tensors and held not in self._checkpoint:  # a tied pair may be saved under one name
                self._checkpoint[held] = _digest(tensors.read(name, held.shape))

    def weights(self) -> bytes:
        """A digest of the tensors alone, which is the same on any machine and for any number of ranks."""
        latest = self._checkpoint | self._updates
        return _digest({name: latest.get(held) for name, held in self._held.items()})

    def adapter(self, slot: int) -> bytes:
        return _digest(self._adapters[slot]) if slot else b""

    def replacement(self, held: Held, values: HostMatrix) -> WeightChange:
        """To be applied with the backend's change, as is the next."""
        return partial(self._replace, held, _digest(values) if self._hashes_updates else b"")

    def adaptation(self, slot: int, modules: Sequence[str], parts: Sequence[LoraWeights | None]) -> WeightChange:
        return partial(self._adapters[slot].update, dict(zip(modules, map(_digest, parts), strict=True)))

    def _replace(self, held: Held, digest: bytes) -> None:
        self._updates[held], self._whole = digest, None
