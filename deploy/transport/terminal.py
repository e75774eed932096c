"""Questions for whoever sits at the terminal. Without one, nothing is asked."""

import getpass
import sys
from pathlib import Path

# Answers come from the terminal itself, since stdin may carry a prompt or audio.
_TERMINAL = Path("/dev/tty")


def _is_attended() -> bool:
    """A daemon may have no stderr, or write to a terminal that it cannot read."""
    try:
        _TERMINAL.open().close()
    except OSError:
        return False
    return sys.stderr is not None and sys.stderr.isatty()


def confirm(question: str) -> bool:
    if not _is_attended():
        return False
    print(f"{question} [yes/no] ", end="", file=sys.stderr, flush=True)
    with _TERMINAL.open() as terminal:
        return terminal.readline().strip().lower() in ("y", "yes")


def ask_secret(question: str) -> str | None:
    return getpass.getpass(question) if _is_attended() else None
