"""Samples of text for a model to read at build time, as rows of ids."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from .. import ops
from ..checkpoint import Checkpoint
from ..checkpoint.files import TOKENIZER
from ..errors import SkdeployError
from ..evaluation import evaluate
from ..graph import trace
from ..language import (
    AttentionSpec,
    HeadNorm,
    KVCache,
    LanguageModel,
    attend_causally,
    to_heads,
    value_heads,
)
from ..ops import Rotation
from ..recurrent import Recurrence, RecurrentSpec
from ..shapes import DType, TensorType
from ..tensor import Tensor
from .blocks import Floats

_PASSAGE_TOKENS = 256
_HELD_OUT_PASSAGES = 3


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    path = checkpoint.file(TOKENIZER)
    if not (content := checkpoint.tokenizer()):
        raise SkdeployError(f"There is no {path}, which calibration needs. Save the tokenizer.")
    try:
        tokenizer = Tokenizer.from_str(json.dumps(content))
    except Exception as error:  # The library raises nothing more specific.
        raise SkdeployError(
            f"{path} is not a tokenizer ({error}). Save the tokenizer again."
        ) from error
    # Training scripts leave these settings in the file.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def read_passages(
    name: str, most: int, tokenizer: Tokenizer, model: LanguageModel, *, with_noise: bool = False
) -> NDArray[np.int32]:
    """Cuts one of this folder's texts into at most `most` rows, which start as prompts do."""
    encoded = tokenizer.encode((files(__package__) / name).read_text("utf-8"))
    start = len(list(takewhile(bool, encoded.special_tokens_mask)))
    bos, text = encoded.ids[:start], [id_ for id_ in encoded.ids[start:] if id_ < model.vocab_size]
    length = max(1, min(_PASSAGE_TOKENS - start, model.max_positions - start, len(text)))
    count = min(most, -(-len(text) // length))
    offsets = np.linspace(0, len(text) - length, count).astype(int)
    rows = [text[offset : offset + length] for offset in offsets]
    if with_noise:
        # One more row, of arbitrary tokens, stands for all the subjects that the text lacks.
        rows.append(np.random.RandomState(0).randint(model.vocab_size, size=length).tolist())
    return np.array([bos + row for row in rows], np.int32)


class PassageCache(KVCache):
    """Attention over passages of one length that lie end to end and do not see each other."""

    def __init__(self, layers: Sequence[AttentionSpec], count: int, length: int) -> None:
        super().__init__(layers, 0, count * length)
        self.positions = ops.constant(np.tile(np.arange(length), count), DType.I32)
        self.count = count
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}

    def recur(self, name: str, spec: RecurrentSpec, layer: Recurrence, *inputs: Tensor) -> Tensor:
        state = ops.constant(0).broadcast_to(spec.state_shape(self.count))
        by_position = (x.reshape(self.count, -1, x.shape[1]).transpose(1, 0, 2) for x in inputs)
        result, _ = layer(state, *by_position)
        return result.transpose(1, 0, *range(2, result.ndim)).reshape(-1, *result.shape[2:])

    def stored(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the heads as attention multiplies them."""
        return q, k, v

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        rotation: Rotation | None = None,
        q_norm: HeadNorm | None = None,
        k_norm: HeadNorm | None = None,
    ) -> Tensor:
        spec = self.layers[layer]
        self._kept[layer] = to_heads(k, spec.head_dim, k_norm, rotation), value_heads(v, spec)
        return self.attend_shared(layer, q, rotation=rotation, q_norm=q_norm)

    def attend_shared(
        self,
        layer: int,
        q: Tensor,
        *,
        rotation: Rotation | None = None,
        q_norm: HeadNorm | None = None,
    ) -> Tensor:
        spec = self.layers[layer]
        batches = (
            heads.reshape(heads.shape[1], self.count, -1, spec.head_dim).transpose(1, 0, 2, 3)
            for heads in (to_heads(q, spec.head_dim, q_norm, rotation), *self._kept[layer])
        )
        attended = attend_causally(spec, *self.stored(*batches))
        return attended.transpose(0, 2, 1, 3).reshape(*q.shape)


def hidden_states(
    model: LanguageModel, passages: NDArray[np.int32], cache: type[PassageCache] = PassageCache
) -> Floats:
    """Returns what the model's head is given after each id."""

    def forward(ids: Tensor) -> Tensor:
        return model.hidden(ids, cache(model.attention, *passages.shape))

    return evaluate(trace(forward, TensorType([passages.size], DType.I32)), passages.ravel())[0]


@dataclass(frozen=True)
class HeldOut:
    """A text that nothing is fitted to, on which a build measures its approximations."""

    model: LanguageModel
    checkpoint: Checkpoint

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.checkpoint)

    @cached_property
    def passages(self) -> NDArray[np.int32]:
        return read_passages("held_out.txt", _HELD_OUT_PASSAGES, self.tokenizer, self.model)

    @cached_property
    def hidden(self) -> Floats:
        return hidden_states(self.model, self.passages)
