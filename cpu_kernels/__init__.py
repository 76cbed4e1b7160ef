"""C++ kernels for CPUs, called from jitted code through XLA's FFI. The sources are in src/."""
