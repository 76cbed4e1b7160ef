"""Compares a backend's kernels with float64 numpy before they are trusted."""
