"""Kernels that users write in CUDA C++."""
