"""Triton kernels, each beside the function that launches it.

Triton compiles a kernel anew for each constant, for an integer argument that is 1 or a multiple of 16, and for a
pointer that is not aligned to 16 bytes. So constants come from the model alone, integers that vary are marked
`do_not_specialize`, and every tensor is contiguous and aligned. Offsets that can pass 2**31 are 64 bits wide.
"""
