"""The kernels in Pallas-Triton, which jax has up to 0.12.1."""
