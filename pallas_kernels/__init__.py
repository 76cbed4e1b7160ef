"""Pallas kernels for NVIDIA GPUs. They take and return plain arrays."""
