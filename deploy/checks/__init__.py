"""Examining a device, and comparing and timing a bundle on it."""
