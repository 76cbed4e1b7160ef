"""Decides which tokens run in each step and which blocks hold them. Plain Python: no JAX."""
