"""Kernels for NVIDIA GPUs. They import Triton, so import them only where `hardware.has_cuda_kernels` is true."""
