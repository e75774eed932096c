"""Releases on a board: pushing them, connecting to the live one, and rolling back."""
