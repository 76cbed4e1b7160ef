"""The `pallas` backend, for NVIDIA GPUs."""
