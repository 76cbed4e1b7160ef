"""The `cpu` backend, whose operations are the C++ kernels."""
