"""Fetch a checkpoint from the Hugging Face Hub into its usual cache."""

import glob
import io
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from ..errors import SkdeployError
from ..progress import Progress
from .files import (
    ADAPTER_CONFIG,
    PROCESSOR_TEMPLATE,
    TEXT_FILES,
    WEIGHTS,
    WEIGHTS_INDEX,
    shard_names,
)
from .licence import LICENCE_FILES, MODEL_CARD

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def fetch(repo: str, progress: Progress) -> Path:
    """Download only the files that we read, and return the snapshot's folder."""
    patterns = [ADAPTER_CONFIG, WEIGHTS, WEIGHTS_INDEX, *TEXT_FILES, MODEL_CARD, *LICENCE_FILES]
    folder = _download(repo, patterns, progress)
    if (folder / WEIGHTS_INDEX).exists() and not (folder / WEIGHTS).exists():
        shards = [glob.escape(name) for name in shard_names(folder / WEIGHTS_INDEX)]
        folder = _download(repo, patterns + shards, progress)
    return folder


def _download(repo: str, patterns: list[str], progress: Progress) -> Path:
    try:
        return Path(
            snapshot_download(
                repo, allow_patterns=patterns, tqdm_class=_reporting_bar(repo, progress)
            )
        )
    except errors.GatedRepoError as error:
        raise SkdeployError(
            f"{repo} is a gated model. Accept its terms at https://huggingface.co/{repo}, "
            f"then {_LOG_IN}."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise SkdeployError(
            f"{repo} is neither a folder here nor a model on the Hugging Face Hub. "
            f"Check the spelling; for a private model, {_LOG_IN}."
        ) from error
    except errors.HFValidationError as error:
        raise SkdeployError(
            f"There is no folder {repo}, and it is not a Hugging Face id such as owner/model."
        ) from error
    except (OSError, errors.HTTPError) as error:  # type: ignore[attr-defined]
        # Offline, newer clients refuse a cached snapshot that lacks any file, even the model card.
        optional = (MODEL_CARD, *LICENCE_FILES, PROCESSOR_TEMPLATE)
        needed = [pattern for pattern in patterns if pattern not in optional]
        if hasattr(error, "snapshot_path") and needed != patterns:
            return _download(repo, needed, progress)
        raise SkdeployError(
            f"{repo} is not a folder here, and could not be fetched from the Hugging Face Hub: "
            f"{error}\nCheck the name and the network. For a gated or private model, {_LOG_IN}."
        ) from error


def _reporting_bar(repo: str, progress: Progress) -> type[tqdm]:
    """The Hub client reports only through a tqdm class, so this one forwards and draws nothing."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options |= {"file": io.StringIO(), "disable": False}
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **options: Any) -> None:
            # Newer clients count the bytes twice: as transferred, and as written.
            is_transfer = self.desc.startswith(("Downloading bytes", "Download complete"))
            if self.unit == "B" and self.total and not is_transfer:
                progress(f"Downloading {repo}", int(self.n), int(self.total))

    return Bar
