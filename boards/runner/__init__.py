"""The portable runner."""
