"""Where a checkpoint comes from: a folder, or a revision of a repository on the Hub."""

from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from ..errors import SkdeployError
from ..progress import Progress
from . import hub
from .tensors import refuse_other_formats


@dataclass(frozen=True)
class Source:
    """A checkpoint whose small files are on this computer. Its weights may not be yet."""

    name: str
    """The Hub id, or the absolute path of `root`."""
    root: Path
    subfolder: str = ""
    commit: str = ""
    """Of the Hub's repository. It is empty for a folder."""

    @property
    def folder(self) -> Path:
        return self.root / self.subfolder

    def fetch_weights(self, progress: Progress) -> None:
        if self.commit:
            hub.fetch_weights(self.name, self.commit, self.subfolder, progress)

    def fetch_adapter(self, progress: Progress) -> None:
        if self.commit:
            hub.fetch_adapter(self.name, self.commit, self.subfolder, progress)


def locate(
    model: str | Path, revision: str | None, subfolder: str | None, progress: Progress
) -> Source:
    """Finds a folder or, where there is none of that name, a Hugging Face id."""
    if not isinstance(model, str | Path):
        raise SkdeployError(f"A model is a folder or a Hugging Face id, not {model!r}.")
    if revision is not None and not (isinstance(revision, str) and revision):
        raise SkdeployError(f"A revision is a branch, a tag or a commit, not {revision!r}.")
    inner = _plain_subfolder(subfolder or "")
    source = replace(_find_root(model, revision, inner, progress), subfolder=inner)
    if not source.folder.is_dir():
        raise SkdeployError(f"{model} has no checkpoint in the subfolder {inner}. Check its name.")
    return source


def _find_root(model: str | Path, revision: str | None, inner: str, progress: Progress) -> Source:
    try:
        is_folder = (path := Path(model).expanduser()).is_dir()
    except (OSError, RuntimeError) as error:
        raise SkdeployError(f"Cannot open {model}: {error}") from error
    if is_folder:
        if revision:
            raise SkdeployError(
                f"{path} is a folder here, and only a model on the Hub has revisions. "
                "Leave out --revision, and the key 'revision' in skdeploy.toml."
            )
        return Source(str(path.resolve()), path.resolve())
    if path.exists():
        refuse_other_formats(path)
        raise SkdeployError(f"{path} is a file. Name the model's folder: {path.parent}")
    if isinstance(model, Path) or model.startswith(("/", ".", "~")):
        raise SkdeployError(f"There is no folder {model}. Check the path.")
    snapshot = hub.fetch_text(model, revision, inner, progress)
    return Source(model, snapshot, commit=snapshot.name)


def _plain_subfolder(subfolder: str) -> str:
    if isinstance(subfolder, str | Path):
        path = PurePosixPath(subfolder)
        if not path.is_absolute() and ".." not in path.parts:
            return "/".join(path.parts)
    raise SkdeployError(
        f"A subfolder is a path inside the model, such as checkpoint-500, not {subfolder!r}."
    )
