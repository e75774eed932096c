"""Keeps runners in the user's cache, so that each is built or downloaded once."""

import fcntl
import tempfile
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path


def cached_program(key: str, name: str, make: Callable[[Path], None]) -> Path:
    """The program stored under `key`. If there is none, `make` writes it at the path given."""
    folder = user_cache_path("skdeploy") / "runners" / key
    program = folder / name
    if program.exists():
        return program
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock, tempfile.TemporaryDirectory(dir=folder) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            draft = Path(scratch) / name
            make(draft)
            draft.chmod(0o755)
            draft.replace(program)
    return program
