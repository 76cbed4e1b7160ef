"""The server's model, cache and kernels as ordinary JAX functions."""
