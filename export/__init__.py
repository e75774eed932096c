"""Trace models and emit StableHLO."""
