"""The built-in board profiles."""
