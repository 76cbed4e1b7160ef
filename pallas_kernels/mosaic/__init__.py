"""The kernels in Mosaic GPU, which need jax 0.11.2 or later."""
