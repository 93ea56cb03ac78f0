"""NumPy in float32, slow and obvious: the oracle that other backends are tested against."""

from headrace.backends.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
