"""Layers for the CPU, in NumPy and its BLAS."""
