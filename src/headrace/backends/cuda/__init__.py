"""The CUDA backend: PyTorch tensors, cuBLAS, Triton kernels and CUDA graphs. Only `gpu.py` needs a GPU to run."""

from headrace.backends.cuda.backend import CudaBackend
from headrace.backends.cuda.gpu import open_gpu

__all__ = ["CudaBackend", "open_gpu"]
