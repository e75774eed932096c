"""Kernels for AVX2 and NEON."""
