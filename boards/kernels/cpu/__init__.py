"""Hand-written kernels for x86-64, aarch64 and 32-bit ARM. docs/kernels.md gives their layouts."""

from .kernel_set import cpu_kernels

__all__ = ["cpu_kernels"]
