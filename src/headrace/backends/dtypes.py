"""The dtypes of weights. NumPy has no bfloat16, and importing ml_dtypes for one would add 0.8 s to every start."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

HostArray = NDArray[Any]

# Two opaque bytes, so that arithmetic on them fails. NumPy appends the width to the name: "bfloat16".
BFLOAT16: Final[np.dtype[Any]] = np.dtype((type("bfloat", (np.void,), {}), 2))
FLOAT16: Final[np.dtype[Any]] = np.dtype(np.float16)
FLOAT32: Final[np.dtype[Any]] = np.dtype(np.float32)


def widen(values: HostArray) -> NDArray[np.float32]:
    """Converts to float32, exactly. A bfloat16 is the upper half of a float32."""
    if values.dtype.name == BFLOAT16.name:
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)


def round_to_bfloat16(values: NDArray[np.float32]) -> HostArray:
    """Rounds to the nearest bfloat16, with ties to even."""
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16).view(BFLOAT16)
