"""Bundles: their manifest, and building one."""
