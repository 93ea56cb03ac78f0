"""Triton kernels, each beside the function that launches it.

Triton compiles a separate version of a kernel for each value of a `tl.constexpr` argument. It also specializes on
whether an integer argument is 1 or a multiple of 16, and on whether a pointer is aligned to 16 bytes. So that no
request waits for a compilation, constants depend only on the model, integers that vary are marked `do_not_specialize`,
and every tensor is contiguous and aligned. Offsets that can exceed 2**31 are 64 bits wide.
"""
