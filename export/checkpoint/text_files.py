"""Which file stands for each of a checkpoint's settings, its tokenizer and its template.

They may lie in several folders: an adapter's own replace its base's, and a subfolder that has no
tokenizer takes the repository's.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from .files import (
    CONFIG,
    OLD_TOKENIZER_FILES,
    PROCESSOR_TEMPLATE,
    TEMPLATE_FILES,
    TEXT_FILES,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    read_json,
    read_optional_json,
    read_start,
)
from .old_tokenizer import convert_tokenizer

_VOCABULARIES = (TOKENIZER, *OLD_TOKENIZER_FILES)


@dataclass(frozen=True)
class TextFiles:
    folder: Path
    """Where a missing file should be put."""
    paths: dict[str, Path]
    """Each file, by the name that it has in a checkpoint."""

    @classmethod
    def of(cls, folder: Path, root: Path) -> Self:
        """Returns the files of `folder`, which is `root` or a subfolder of it."""
        own = cls(folder, _find(folder, TEXT_FILES))
        if folder == root or own._has_vocabulary:
            return own
        return own._over(_find(root, (*TOKENIZER_FILES, *TEMPLATE_FILES)))

    def over_base(self, base: Self) -> Self:
        """Returns an adapter's files with its base's. Like PEFT, it reads the base's config."""
        own = type(self)(self.folder, self.paths | {CONFIG: base.path(CONFIG)})
        return own._over(base.paths)

    def path(self, name: str) -> Path:
        return self.paths.get(name, self.folder / name)

    def json(self, name: str) -> dict[str, Any]:
        return read_optional_json(self.path(name))

    def tokenizer(self) -> dict[str, Any]:
        """Returns the contents of tokenizer.json, or what older files give in its place."""
        if TOKENIZER in self.paths:
            return read_json(self.paths[TOKENIZER])
        return convert_tokenizer(self.paths, self.json(CONFIG), self.json(TOKENIZER_CONFIG))

    def copy(self, destination: Path) -> None:
        """Copies the files. The tokenizer loses its indentation, which is half of a large one."""
        if tokenizer := self.tokenizer():
            compact = json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":"))
            (destination / TOKENIZER).write_text(compact, "utf-8", errors="backslashreplace")
        for name, path in self.paths.items():
            if name not in _VOCABULARIES:
                (destination / name).parent.mkdir(exist_ok=True)
                (destination / name).write_bytes(read_start(path))

    @property
    def _has_vocabulary(self) -> bool:
        return any(name in self.paths for name in _VOCABULARIES)

    def _over(self, others: dict[str, Path]) -> Self:
        """Fills in from `others`. Two vocabularies are never mixed, nor two sets of templates."""
        kept, replaced = dict(others), list[str]()
        if self._has_vocabulary:
            replaced += [*TOKENIZER_FILES, *OLD_TOKENIZER_FILES]
        if _find(self.folder, TEMPLATE_FILES) or self.json(TOKENIZER_CONFIG).get("chat_template"):
            replaced += TEMPLATE_FILES
        elif (settings := kept.get(TOKENIZER_CONFIG)) and read_json(settings).get("chat_template"):
            # The template outlives the settings that hold it: a processor's file has the same key.
            kept[PROCESSOR_TEMPLATE] = settings
        kept = {
            name: path for name, path in kept.items() if not any(map(Path(name).match, replaced))
        }
        return type(self)(self.folder, kept | self.paths)


def _find(folder: Path, patterns: Sequence[str]) -> dict[str, Path]:
    if not (folder / TOKENIZER).exists() and TOKENIZER in patterns:
        patterns = [*patterns, *OLD_TOKENIZER_FILES]
    found = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    return {path.relative_to(folder).as_posix(): path for path in found}
