"""The `cpu` backend: a forward pass is traced once, and native kernels replay it in one call for each step."""

from headrace._native import instruction_sets
from headrace.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend", "instruction_sets"]
