"""Merges a LoRA adapter into its base's tensors, a run of rows at a time, as each is read.

The result is what the adapted model computed in training. Where only one of two tied tables was
adapted, they therefore come apart.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from ..errors import SkdeployError
from .adapter import Adapter
from .tensors import MERGE_ADAPTER, Floats, StoredTensor, bare_name, tensors_in, unwrapped_name

_TABLES = (("embed_tokens", "lm_head"), ("decoder.embed_tokens", "proj_out"))
_PER_LAYER_TABLE = "embed_tokens_per_layer"
_OTHER_SENSES = re.compile(
    r"\b(vision_\w+|visual|audio_tower|multi_modal_\w+|embed_(vision|audio))\b"
)
# A state_dict that was saved without PEFT's help still has the adapter's name, "default".
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.token_adapter)?"
    r"\.(?P<part>(?:lora_\w+|trainable_tokens_delta|base_layer|original_module|modules_to_save)"
    r"(?:\..+)?|\w+)"
)
_DELTA = "trainable_tokens_delta"
_UNTRAINED = ("base_layer.weight", "weight", "original_module.weight")
_SAME_BASE = "Check that this is the base that the adapter was trained on, or name it with --base."


@dataclass(frozen=True)
class _Computed(StoredTensor):
    compute: Callable[[slice], Floats]

    def rows(self, span: slice) -> Floats:
        return self.compute(span)

    def columns(self, span: slice, columns: slice) -> Floats:
        return self.compute(span)[:, columns]


@dataclass
class _Module:
    """What an adapter holds for one layer. Each tensor is removed as it is used."""

    name: str = ""
    """As PEFT's patterns see it."""
    parts: dict[str, StoredTensor] = field(default_factory=dict)

    def take(self, *names: str) -> StoredTensor | None:
        """Removes all of these parts, and returns the first that was there."""
        found = [self.parts.pop(name) for name in names if name in self.parts]
        return found[0] if found else None


def merge(
    base: Mapping[str, StoredTensor], adapter: Adapter, *, may_be_tied: bool
) -> dict[str, StoredTensor]:
    """Returns the adapted model's tensors, by their bare names."""
    merger = _Merger(base, adapter)
    for embedding, head in _TABLES:
        if f"{embedding}.weight" in base or f"{head}.weight" in base:
            merger.adapt_tables(embedding, head, may_be_tied)
    if _PER_LAYER_TABLE in merger.modules and f"{_PER_LAYER_TABLE}.weight" in base:
        merger.adapt_lone_table(_PER_LAYER_TABLE)
    for name in list(merger.modules):
        merger.adapt_layer(name)
    return merger.tensors


def vocabulary_size(tensors: Mapping[str, StoredTensor]) -> int:
    keys = [f"{name}.weight" for pair in _TABLES for name in pair]
    return next((tensors[key].shape[0] for key in keys if key in tensors), 0)


class _Merger:
    def __init__(self, base: Mapping[str, StoredTensor], adapter: Adapter) -> None:
        self.tensors = dict(base)
        self.modules = _read_modules(adapter)
        self._settings, self._path = adapter.settings, adapter.weights_path

    def adapt_tables(self, embedding: str, head: str, may_be_tied: bool) -> None:
        """Unlike other weights, these two may change their number of rows, and may be one."""
        modules = [self.modules.pop(name, _Module(name)) for name in (embedding, head)]
        keys = [f"{embedding}.weight", f"{head}.weight"]
        stored = [self.tensors[key] for key in keys if key in self.tensors]
        is_tied = may_be_tied and stored[0].equals(stored[-1])
        if len(stored) == 1 and not is_tied:
            return  # The model's loader says which is missing.

        copies = [self._trained_copy(module, "weight") for module in modules]
        under = [module.take(*_UNTRAINED) for module in modules]
        if is_tied:
            stored = [under[0] or under[1] or stored[0]] * 2
        tables = [x or y or z for x, y, z in zip(copies, under, stored, strict=True)]

        deltas = [module.take(_DELTA) for module in modules]
        if is_tied and not copies[1]:
            deltas[1] = deltas[1] or deltas[0]
        width = stored[0].shape[1:]
        for key, module, table, delta in zip(keys, modules, tables, deltas, strict=True):
            self.tensors[key] = self._adapted_table(table, width, module, delta)
        if len(rows := {self.tensors[key].shape[0] for key in keys}) > 1:
            raise self._unsaved_rows(min(rows))

    def adapt_lone_table(self, name: str) -> None:
        """Gemma 4 has a further table with a row for each token, which is tied to nothing."""
        module, key = self.modules.pop(name), f"{name}.weight"
        copy, under = self._trained_copy(module, "weight"), module.take(*_UNTRAINED)
        table, width = copy or under or self.tensors[key], self.tensors[key].shape[1:]
        self.tensors[key] = self._adapted_table(table, width, module, module.take(_DELTA))

    def adapt_layer(self, name: str) -> None:
        module = self.modules.pop(name)
        leaves = {x.rpartition(".")[2] for x in module.parts if not x.startswith(("lora_", _DELTA))}
        for leaf in sorted(leaves):
            saved = self._trained_copy(module, leaf)
            under = module.take(f"base_layer.{leaf}", leaf, f"original_module.{leaf}")
            if tensor := saved or under:
                self._check_shape(tensor, self._base(f"{name}.{leaf}", tensor).shape)
                self.tensors[f"{name}.{leaf}"] = tensor
        if bias := module.take("lora_B.bias"):
            self.tensors[f"{name}.bias"] = self._with_bias(name, bias, module)
        if module.parts:
            weight = self._base(f"{name}.weight", next(iter(module.parts.values())))
            self.tensors[f"{name}.weight"] = self._with_lora(weight, module)
        self._refuse_the_rest(module)

    def _adapted_table(
        self,
        table: StoredTensor,
        width: tuple[int, ...],
        module: _Module,
        delta: StoredTensor | None,
    ) -> StoredTensor:
        self._check_shape(table, (*table.shape[:1], *width))
        if delta:
            table = self._with_rows(table, self._settings.token_ids(module.name), delta)
        table = self._with_lora(table, module)
        self._refuse_the_rest(module)
        return table

    def _trained_copy(self, module: _Module, leaf: str) -> StoredTensor | None:
        plain = [leaf] if self._settings.is_saved(module.name) else []
        return module.take(f"modules_to_save.{leaf}", *plain)

    def _with_lora(self, weight: StoredTensor, module: _Module) -> StoredTensor:
        """Returns W + scale B A. DoRA then gives each output its trained length."""
        is_embedding = "lora_embedding_A" in module.parts
        names = (
            ("lora_embedding_A", "lora_embedding_B")
            if is_embedding
            else ("lora_A.weight", "lora_B.weight")
        )
        if len(weight.shape) != 2 or not module.parts.keys() >= set(names):
            return weight
        weight.require_floats()
        a, b = map(module.parts.pop, names)
        rank, scale = self._settings.rank(module.name), self._settings.scale(module.name)
        outputs, inputs = weight.shape[::-1] if is_embedding else weight.shape
        if a.shape[:1] != (rank,):
            raise SkdeployError(
                f"{a.key} in {self._path} has the shape {list(a.shape)}, but r and rank_pattern "
                f"give it the rank {rank}. Check that both files come from the same adapter."
            )
        self._check_shape(a, (rank, inputs))
        self._check_shape(b, (outputs, rank))

        def summed(span: slice) -> Floats:
            left, right = (a.read().T, b.read().T) if is_embedding else (b.read(), a.read())
            # Laid out alike, the two sides of a tied adapter round alike, and so stay one table.
            product = np.ascontiguousarray(left[span]) @ np.ascontiguousarray(right)
            return weight.rows(span) + np.float32(scale) * product

        merged = _computed(weight, summed)
        if not self._settings.use_dora:
            return merged
        lengths = module.take("lora_magnitude_vector", "lora_magnitude_vector.weight")
        if not lengths:
            raise SkdeployError(
                f"{self._path} has no lora_magnitude_vector for {module.name}, though use_dora is "
                "set. Save the adapter again."
            )
        self._check_shape(lengths, (outputs,))
        return (
            _with_column_lengths(merged, lengths)
            if is_embedding
            else _with_row_lengths(merged, lengths)
        )

    def _with_bias(self, name: str, bias: StoredTensor, module: _Module) -> StoredTensor:
        if not (own := self.tensors.get(f"{name}.bias")):
            raise SkdeployError(
                f"{self._path} was trained with lora_bias, which cannot be merged into "
                f"{module.name}: that layer has no bias. Train it without."
            )
        self._check_shape(bias, own.shape)
        scale = np.float32(self._settings.scale(module.name))
        return _computed(own, lambda span: own.rows(span) + scale * bias.rows(span))

    def _with_rows(self, table: StoredTensor, ids: list[int], delta: StoredTensor) -> StoredTensor:
        """Returns the table with its trained tokens' rows. Despite its name, `delta` replaces."""
        count, width = table.shape
        self._check_shape(delta, (len(ids), width))
        grown = count + len({token for token in ids if token >= count})
        if max(ids) >= grown:
            raise self._unsaved_rows(count)

        def replaced(span: slice) -> Floats:
            values = np.empty((span.stop - span.start, width), np.float32)
            if span.start < count:
                values[: count - span.start] = table.rows(slice(span.start, min(span.stop, count)))
            places = np.array(ids) - span.start
            inside = (places >= 0) & (places < len(values))
            values[places[inside]] = delta.read()[inside]
            return values

        return _Computed(table.path, table.key, table.dtype, (grown, width), replaced)

    def _base(self, key: str, adapting: StoredTensor) -> StoredTensor:
        if key not in self.tensors:
            raise SkdeployError(
                f"{self._path} has {adapting.key}, but its base has no {key}. {_SAME_BASE}"
            )
        return self.tensors[key]

    def _check_shape(self, tensor: StoredTensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            raise SkdeployError(
                f"{tensor.key} in {tensor.path} has the shape {list(tensor.shape)}, but the base "
                f"and the adapter's settings imply {list(shape)}. {_SAME_BASE} If tokens were "
                "added, save the adapter with `save_embedding_layers=True`."
            )

    def _unsaved_rows(self, first: int) -> SkdeployError:
        return SkdeployError(
            f"{self._path} was trained with added tokens, but lacks some of their rows, from id "
            f"{first} on. Save it with `save_pretrained(FOLDER, save_embedding_layers=True)`."
        )

    def _refuse_the_rest(self, module: _Module) -> None:
        for tensor in module.parts.values():
            raise SkdeployError(
                f"{self._path} has {tensor.key}, which is not part of a whole LoRA of a linear "
                f"layer or an embedding, as its settings describe one. {MERGE_ADAPTER}"
            )


def _read_modules(adapter: Adapter) -> dict[str, _Module]:
    """Returns the adapter's tensors by their module's bare name, without those for images."""
    modules: dict[str, _Module] = defaultdict(_Module)
    for tensor in tensors_in(adapter.weights_path):
        if _OTHER_SENSES.search(tensor.key):
            continue
        tensor.require_floats()
        key = _KEY.fullmatch(re.sub(r"\.default\b", "", unwrapped_name(tensor.key)))
        name, part = (key["module"], key["part"]) if key else ("", tensor.key)
        module = modules[bare_name(name)]
        if 0 in tensor.shape or module.parts.setdefault(part, tensor) is not tensor:
            raise SkdeployError(
                f"{tensor.key} in {tensor.path} is empty, or is there twice. After training on "
                "several GPUs, gather the weights before saving the adapter."
            )
        module.name = name
    if not modules:
        raise SkdeployError(
            f"{adapter.weights_path} has no weights for text or speech. After training on several "
            "GPUs, gather the weights before saving the adapter."
        )
    return modules


def _computed(like: StoredTensor, compute: Callable[[slice], Floats]) -> StoredTensor:
    return _Computed(like.path, like.key, like.dtype, like.shape, compute)


def _with_row_lengths(matrix: StoredTensor, lengths: StoredTensor) -> StoredTensor:
    def scaled(span: slice) -> Floats:
        rows = matrix.rows(span)
        return np.asarray(rows * (lengths.rows(span) / np.linalg.norm(rows, axis=1))[:, None])

    return _computed(matrix, scaled)


def _with_column_lengths(table: StoredTensor, lengths: StoredTensor) -> StoredTensor:
    @cache
    def factors() -> Floats:
        squares = sum(np.square(table.rows(x)).sum(0, dtype=np.float64) for x in table.spans())
        return np.asarray(lengths.read() / np.sqrt(squares), np.float32)

    return _computed(table, lambda span: table.rows(span) * factors())
