"""Opens the CPU or GPU storage that a trainer on this machine shares through torch."""

from typing import Any

import torch
from torch.multiprocessing import reductions

from headrace.features.weight_update.incoming_tensors import Bytes, UpdateError


def named_segment(manager: bytes, handle: bytes, size: int) -> Bytes:
    """Maps a named shared-memory segment through torch, which counts its users and removes it after the last."""
    storage = reductions.rebuild_storage_filename(torch.UntypedStorage, manager, handle, size)  # type: ignore[no-untyped-call]
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


def cuda_span(device: int | str, handles: tuple[Any, ...], start: int, stop: int) -> Bytes:
    """Copies a byte range to the host. `handles` are `rebuild_cuda_tensor`'s arguments from `storage_handle` on."""
    if not torch.cuda.is_available():
        raise UpdateError("the pickle refers to a GPU's memory, and this server has no GPU; send CPU tensors")
    span = reductions.rebuild_cuda_tensor(  # type: ignore[no-untyped-call]
        torch.Tensor, (stop - start,), (1,), start, torch.TypedStorage, torch.uint8, _index_of(device), *handles
    )
    data: Bytes = span.cpu().numpy()
    return data


def _index_of(device: int | str) -> int:
    """Returns the local GPU index. SGLang's senders give a UUID, because two processes may number GPUs differently."""
    for index in range(torch.cuda.device_count()):
        if device in (index, str(torch.cuda.get_device_properties(index).uuid)):
            return index
    raise UpdateError(f"the pickle refers to GPU {device}, which this server cannot see")
