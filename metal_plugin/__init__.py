"""Apple's GPUs: what each JAX plugin for Metal can do, and kernels that ask no more of it."""
