"""Kernels for Vulkan GPUs."""
