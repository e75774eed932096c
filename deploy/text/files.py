"""Reading a checkpoint's text files."""

import json
from pathlib import Path
from typing import Any

from ...export.errors import SkdeployError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SkdeployError(f"Cannot read {path} as UTF-8 text: {error}") from error


def read_settings(path: Path) -> dict[str, Any]:
    """The JSON object in a file that a checkpoint need not have."""
    if not path.is_file():
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise SkdeployError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise SkdeployError(f"{path} must hold a JSON object.")
    return settings
