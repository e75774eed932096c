"""How long steps report to whoever is watching."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a step's name, the work done and its total; a total of 0 means unknown."""
NOTE = "note: "
"""A step whose name begins with this is a remark for the user, and no work."""


def silent(step: str, done: int, total: int) -> None:
    """Report nothing."""
