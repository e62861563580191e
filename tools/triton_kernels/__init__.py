"""Triton kernels for compute capability 10.0, whose tensor cores only a compiler should program."""
