"""Opens a checkpoint in order to build or export it."""

from pathlib import Path

from .checkpoint import Checkpoint
from .models import load_model, notes_on
from .progress import NOTE, Progress
from .speech import is_speech, load_speech_model


def open_supported(
    model: str | Path,
    revision: str | None,
    subfolder: str | None,
    base: str | Path | None,
    progress: Progress,
) -> Checkpoint:
    """An unknown family, or a setting that is not implemented, is refused before any download."""
    progress(f"Reading {model}", 0, 0)
    checkpoint = Checkpoint.open(
        model, revision=revision, subfolder=subfolder, base=base, load=_load, progress=progress
    )
    if checkpoint.base:
        progress(f"{NOTE}{checkpoint.name} is merged into {checkpoint.base.name}.", 0, 0)
    for note in notes_on(checkpoint):
        progress(NOTE + note, 0, 0)
    return checkpoint


def _load(checkpoint: Checkpoint) -> object:
    return (load_speech_model if is_speech(checkpoint) else load_model)(checkpoint)
