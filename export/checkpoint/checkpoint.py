"""A checkpoint folder: its settings, its tensors and its tokenizer's files."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from ..errors import SkdeployError
from ..primitives import Parameter
from ..progress import Progress, silent
from ..tensor import Tensor, apply
from .adapter import NAME_THE_BASE, Adapter, is_adapter
from .files import ADAPTER_CONFIG, CONFIG, Settings, read_json, validate_settings
from .licence import LICENCE, read_licence
from .merging import merge, vocabulary_size
from .source import Source, locate
from .stop_tokens import read_stop_ids
from .tensors import USE_ORIGINAL, Floats, StoredTensor, bare_name, list_tensors, weight_files
from .text_files import TextFiles

# Where bitsandbytes, GPTQ and AWQ; MLX; and compressed-tensors describe their formats.
_QUANTISATION_KEYS = ("quantization_config", "quantization", "compression_config")


class _WeightsNeeded(Exception):
    """A checkpoint was asked about its tensors before they were fetched."""


class Checkpoint:
    """A model as transformers saves it, or a PEFT adapter merged into one.

    Opening one checks its files and reads no weights.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._read_settings(name, Source(str(folder), folder), None)
        self._list_weights(silent)

    @classmethod
    def open(
        cls,
        model: str | Path,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        base: str | Path | None = None,
        base_revision: str | None = None,
        load: Callable[[Self], object] | None = None,
        progress: Progress = silent,
    ) -> Self:
        """Open a folder or, where there is none of that name, a Hugging Face id.

        `base` replaces the model that an adapter names. `load` is tried before any weights are
        downloaded, until it first asks about a tensor, so that it can refuse the settings early.
        """
        source, adapter = locate(model, revision, subfolder, progress), None
        name = source.name if source.commit else source.folder.name
        if is_adapter(source.folder):
            adapter = Adapter(source)
            source = adapter.locate_base(base, base_revision, progress)
        elif base is not None:
            raise SkdeployError(
                f"{model} has no {ADAPTER_CONFIG}, so it is not an adapter and has no base. "
                "Leave out --base, and the key 'base' in skdeploy.toml."
            )
        checkpoint = cls.__new__(cls)
        checkpoint._read_settings(name, source, adapter)
        if load:
            with suppress(_WeightsNeeded):
                load(checkpoint)
        checkpoint._list_weights(progress)
        return checkpoint

    def _read_settings(self, name: str, whole: Source, adapter: Adapter | None) -> None:
        self.name = name
        self.source = adapter.source if adapter else whole
        self.base = whole if adapter else None
        self.folder = whole.folder
        """Of config.json and the whole model's weights. `file` finds the other files."""
        self.config_path = whole.folder / CONFIG
        if not self.config_path.exists():
            weight_files(whole.folder)  # It says what the folder holds instead.
        advice = NAME_THE_BASE if adapter else USE_ORIGINAL
        self.config: Mapping[str, Any] = _read_config(self.config_path, advice)
        self.model_type: str = self.config["model_type"]
        self._adapter = adapter
        self._text = TextFiles.of(whole.folder, whole.root)
        if adapter:
            self._text = TextFiles.of(self.source.folder, self.source.root).over_base(self._text)
        self._listed: Mapping[str, StoredTensor] | None = None
        self._parameters: dict[str, Parameter] = {}
        self._used: set[str] = set()

    def _list_weights(self, progress: Progress) -> None:
        if self._adapter:
            self._adapter.fetch_weights(progress)
        (self.base or self.source).fetch_weights(progress)
        self._weight_files = weight_files(self.folder)
        self._listed = base = list_tensors(self._weight_files)
        if self._adapter:
            self._weight_files += [self._adapter.config_path, self._adapter.weights_path]
            may_be_tied = self.config.get("tie_word_embeddings") is not False
            self._listed = merge(base, self._adapter, may_be_tied=may_be_tied)
            if (rows := vocabulary_size(self._listed)) != vocabulary_size(base):
                self.config = _with_vocabulary(self.config, rows)

    @property
    def _tensors(self) -> Mapping[str, StoredTensor]:
        if self._listed is None:
            raise _WeightsNeeded
        return self._listed

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """Every token that a file declares to end a reply, or that ends the template's turns."""
        return read_stop_ids(self._text)

    @cached_property
    def licence(self) -> bytes:
        """What the model cards and any licence files say. It is empty if there are neither."""
        folders = [y for x in (self.source, self.base) if x for y in (x.folder, x.root)]
        return b"\n".join(filter(None, dict.fromkeys(map(read_licence, folders))))

    def file(self, name: str) -> Path:
        """Returns the path of a text file, which need not exist. An adapter's own comes first."""
        return self._text.path(name)

    def tokenizer(self) -> dict[str, Any]:
        """Returns the contents of tokenizer.json, or nothing if there is no tokenizer to read."""
        return self._text.tokenizer()

    def text_files(self) -> list[Path]:
        """The tokenizer, template and settings files that the host needs at run time."""
        return list(self._text.paths.values())

    def copy_text_files(self, destination: Path) -> None:
        """Copy `text_files`, and the licence if there is one."""
        if self.licence:
            (destination / LICENCE).write_bytes(self.licence)
        self._text.copy(destination)

    def fingerprint(self, *, without: str = "") -> str:
        """A hash of the contents of every file that a build reads, but for one of that name."""
        digest = hashlib.sha256()
        for name, path in (self._text.paths | {x.name: x for x in self._weight_files}).items():
            if name == without:
                continue
            digest.update(name.encode())
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def settings(self, schema: type[Settings]) -> Settings:
        """config.json, validated. A value that the schema refuses is reported by its key."""
        return validate_settings(schema, self.config, self.config_path)

    def has(self, key: str) -> bool:
        return bare_name(key) in self._tensors

    def shape(self, key: str) -> tuple[int, ...]:
        return self._stored(key).shape

    def same_values(self, first: str, second: str) -> bool:
        return self._stored(first).equals(self._stored(second))

    def parameter(self, key: str, shape: tuple[int, ...]) -> Tensor:
        """The tensor `key`, whatever prefixes its name was saved with, read lazily as f32."""
        return self._weight(key, "", shape, self._use(key, shape).read)

    def columns(self, key: str, shape: tuple[int, int], start: int, stop: int) -> Tensor:
        """Returns some columns of the matrix `key` as a weight that reads only those."""
        read = partial(self._use(key, shape).read, slice(start, stop))
        return self._weight(key, f"[:,{start}:{stop}]", (shape[0], stop - start), read)

    def unused_tensors(self) -> list[str]:
        """The bare names of the tensors that `parameter` has not been asked for."""
        return sorted(self._tensors.keys() - self._used)

    def _use(self, key: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = self._stored(key)
        stored.require_floats()
        if stored.shape != shape:
            raise SkdeployError(
                f"{stored.key} in {stored.path} has the shape {list(stored.shape)}, but {CONFIG} "
                f"implies {list(shape)}. Check that both files come from the same model."
            )
        self._used.add(bare_name(key))
        return stored

    def _weight(
        self, key: str, part: str, shape: tuple[int, ...], read: Callable[[], Floats]
    ) -> Tensor:
        weight = Parameter(key + part, shape, read, digest=f"{self.source.folder} {self.folder}")
        return apply(self._parameters.setdefault(bare_name(key) + part, weight))

    def _stored(self, key: str) -> StoredTensor:
        if not self.has(key):
            raise SkdeployError(
                f"{self.folder} lacks the tensor {key}, which its {CONFIG} calls for. "
                "Check that the weights are complete and come from the same model."
            )
        return self._tensors[bare_name(key)]


def _read_config(path: Path, advice: str) -> dict[str, Any]:
    config = read_json(path)
    for key in _QUANTISATION_KEYS:
        if config.get(key):
            raise SkdeployError(f"{path} has {key}: the model is already quantised. {advice}")
    if not isinstance(config.get("model_type"), str):
        raise SkdeployError(f'{path} has no model_type. Add the model\'s family, such as "llama".')
    return config


def _with_vocabulary(config: Mapping[str, Any], rows: int) -> dict[str, Any]:
    if isinstance(text := config.get("text_config"), dict):
        return {**config, "text_config": text | {"vocab_size": rows}}
    return {**config, "vocab_size": rows}
