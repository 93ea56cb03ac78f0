"""The `cpu` backend: a forward pass recorded once, and replayed by native kernels in one call per step."""

from headrace._native import instruction_sets
from headrace.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend", "instruction_sets"]
