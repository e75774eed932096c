"""Compile traced models for a board."""
