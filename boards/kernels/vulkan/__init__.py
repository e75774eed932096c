"""Kernels for Vulkan GPUs."""

from .kernel_set import vulkan_kernels

__all__ = ["vulkan_kernels"]
