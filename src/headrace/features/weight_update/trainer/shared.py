"""Storage that a trainer on this machine shares through torch."""

from typing import Any

import torch
from torch.multiprocessing import reductions

from headrace.features.weight_update.incoming_tensors import Bytes, UpdateError


def named_segment(manager: bytes, handle: bytes, size: int) -> Bytes:
    """Torch counts the segment's users inside it, and removes it after the last."""
    storage = reductions.rebuild_storage_filename(torch.UntypedStorage, manager, handle, size)  # type: ignore[no-untyped-call]
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


def cuda_span(device: int | str, handles: tuple[Any, ...], start: int, stop: int) -> Bytes:
    """`handles` are the arguments of `rebuild_cuda_tensor` from its `storage_handle` on."""
    if not torch.cuda.is_available():
        raise UpdateError("the pickle refers to a GPU's memory, and this server has no GPU; send CPU tensors")
    span = reductions.rebuild_cuda_tensor(  # type: ignore[no-untyped-call]
        torch.Tensor, (stop - start,), (1,), start, torch.TypedStorage, torch.uint8, _index_of(device), *handles
    )
    data: Bytes = span.cpu().numpy()
    return data


def _index_of(device: int | str) -> int:
    """SGLang's senders name a GPU by its UUID, because the two processes may number it differently."""
    for index in range(torch.cuda.device_count()):
        if device in (index, str(torch.cuda.get_device_properties(index).uuid)):
            return index
    raise UpdateError(f"the pickle refers to GPU {device}, which this server cannot see")
