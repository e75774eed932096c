"""A checkpoint's licence. Most only name it, in the model card's front matter."""

import re
from pathlib import Path

from .files import read_start

LICENCE = "LICENSE"
"""The file in a bundle that holds all that the checkpoint says about its licence."""
MODEL_CARD = "README.md"
LICENCE_FILES = ("LICEN[CS]E*", "[Ll]icen[cs]e*", "COPYING*", "NOTICE*", "Notice*", "USE_POLICY*")

_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[ \t]*\n(.*?\n)---", re.DOTALL)
# A value may go on over indented lines, or be a list.
_FIELD = re.compile(rb"^license(?:_name|_link)?:.*\n(?:[ \t-].*\n)*", re.MULTILINE)


def read_licence(folder: Path) -> bytes:
    """Returns the card's licence fields, then each licence file, under headings that name them."""
    parts = {}
    if (folder / MODEL_CARD).is_file():
        card = read_start(folder / MODEL_CARD).replace(b"\r\n", b"\n")
        if front_matter := _FRONT_MATTER.match(card):
            parts["the model card"] = b"".join(_FIELD.findall(front_matter[1]))
    for path in sorted({path for pattern in LICENCE_FILES for path in folder.glob(pattern)}):
        if path.is_file():
            parts[path.name] = read_start(path)
    return b"\n".join(heading(source) + text for source, text in parts.items() if text)


def heading(source: str) -> bytes:
    return f"==== From {source} ====\n\n".encode(errors="replace")
