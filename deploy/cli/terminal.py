"""Printing text that came from a model or a board, whose control characters a terminal obeys."""

import re
import sys
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str, stream: TextIO) -> str:
    """Returns the text for `stream`: exact for a pipe or a file."""
    return _CONTROLS.sub("", text) if stream.isatty() else text


def note(message: str) -> None:
    """Tell the user something that is not the result."""
    print(harmless(message, sys.stderr), file=sys.stderr, flush=True)
