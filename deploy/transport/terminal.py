"""Questions for whoever sits at the terminal. Without one, nothing is asked."""

import getpass
import sys
from pathlib import Path

# Answers come from the terminal itself, since stdin may carry a prompt or audio.
_TERMINAL = Path("/dev/tty")


def confirm(question: str) -> bool:
    if not sys.stderr.isatty():
        return False
    print(f"{question} [yes/no] ", end="", file=sys.stderr, flush=True)
    with _TERMINAL.open() as terminal:
        return terminal.readline().strip().lower() in ("y", "yes")


def ask_secret(question: str) -> str | None:
    return getpass.getpass(question) if sys.stderr.isatty() else None
