"""Fetch a checkpoint from the Hugging Face Hub into its usual cache."""

import glob
import io
import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from ..errors import SkdeployError
from ..progress import Progress
from .files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    OLD_TOKENIZER_FILES,
    PROCESSOR_TEMPLATE,
    TEXT_FILES,
    TOKENIZER,
    WEIGHTS,
    WEIGHTS_INDEX,
    shard_names,
)
from .licence import LICENCE_FILES, MODEL_CARD

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
# Every request includes these, because the client warns of one that matches no file.
_SETTINGS = (CONFIG, ADAPTER_CONFIG)


def fetch_text(repo: str, revision: str | None, subfolder: str, progress: Progress) -> Path:
    """Downloads the small files that we read. Returns their folder, named after its commit."""
    names = [ADAPTER_CONFIG, WEIGHTS_INDEX, *TEXT_FILES, MODEL_CARD, *LICENCE_FILES]
    patterns = names + _within(subfolder, names)
    root = _download(repo, revision, patterns, progress)
    if not any((root / subfolder / name).exists() for name in _SETTINGS):
        place = f"in the subfolder {subfolder}" if subfolder else "at its top"
        raise SkdeployError(
            f"{repo} has no checkpoint {place}: there is no {CONFIG} or {ADAPTER_CONFIG}. Name the "
            "folder that has one with --subfolder. In place of GGUF files, build their original."
        )
    if not (root / subfolder / TOKENIZER).exists():
        older = [*OLD_TOKENIZER_FILES, *_within(subfolder, OLD_TOKENIZER_FILES)]
        _download(repo, root.name, older + _within(subfolder, _SETTINGS), progress)
    return root


def fetch_weights(repo: str, commit: str, subfolder: str, progress: Progress) -> None:
    """Downloads the weights of the commit that `fetch_text` found, wherever its branch is now."""
    names = [*_SETTINGS, WEIGHTS]
    folder = _download(repo, commit, _within(subfolder, names), progress) / subfolder
    if (folder / WEIGHTS_INDEX).exists() and not (folder / WEIGHTS).exists():
        shards = [glob.escape(name) for name in shard_names(folder / WEIGHTS_INDEX)]
        _download(repo, commit, _within(subfolder, shards), progress)


def fetch_adapter(repo: str, commit: str, subfolder: str, progress: Progress) -> None:
    """Does the same for an adapter's weights, without any merged model that lies beside them."""
    _download(repo, commit, _within(subfolder, [ADAPTER_CONFIG, ADAPTER_WEIGHTS]), progress)


def _within(subfolder: str, patterns: Sequence[str]) -> list[str]:
    return [posixpath.join(glob.escape(subfolder), pattern) for pattern in patterns]


def _download(repo: str, revision: str | None, patterns: list[str], progress: Progress) -> Path:
    bar = _reporting_bar(repo, progress)
    try:
        return Path(
            snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=bar)
        )
    except errors.RevisionNotFoundError as error:
        raise SkdeployError(
            f"{repo} has no revision {revision!r}. Give a branch, a tag or a commit of it."
        ) from error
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
            f"There is no folder {repo}, and it is not a Hugging Face id such as owner/model. "
            "A folder within a model on the Hub is named with --subfolder."
        ) from error
    except (OSError, errors.HTTPError) as error:  # type: ignore[attr-defined]
        # Offline, newer clients refuse a cached snapshot that lacks any file, even the model card.
        optional = (MODEL_CARD, *LICENCE_FILES, PROCESSOR_TEMPLATE)
        needed = [pattern for pattern in patterns if posixpath.basename(pattern) not in optional]
        if hasattr(error, "snapshot_path") and needed != patterns:
            return _download(repo, revision, needed, progress)
        raise SkdeployError(
            f"{repo} is not a folder here, and could not be fetched from the Hugging Face Hub: "
            f"{error}\nCheck the name and the network. For a gated or private model, {_LOG_IN}."
        ) from error


def _reporting_bar(repo: str, progress: Progress) -> type[tqdm]:
    """The Hub client reports only through a tqdm class, so this one forwards and draws nothing."""

    class Bar(tqdm):
        monitor_interval = 0  # Or else each such class starts a thread that never ends.

        def __init__(self, *args: Any, **options: Any) -> None:
            options |= {"file": io.StringIO(), "disable": False}
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **options: Any) -> None:
            # Newer clients count the bytes twice: as transferred, and as written.
            is_transfer = self.desc.startswith(("Downloading bytes", "Download complete"))
            if self.unit == "B" and self.total and not is_transfer:
                progress(f"Downloading {repo}", int(self.n), int(self.total))

    return Bar
