"""What a speech model looks like to the rest of skdeploy: an encoder and a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from .. import ops
from ..language import AttentionSpec, KVCache
from ..shapes import Extent
from ..speech_usage import Usage
from ..tensor import Tensor

Listen = Callable[[int, Tensor], Tensor]
"""Cross attention: a layer's index and its queries give [tokens, heads * head_dim]."""


class SpeechModel(ABC):
    """An encoder-decoder over traced tensors. Activations are flat: [frames or tokens, width]."""

    usage: Usage
    vocab_size: int
    max_positions: int
    attention: Sequence[AttentionSpec]
    """One for each decoder layer. Its cross attention has the same heads."""
    exact: Sequence[Tensor] = ()
    """Matrices of signal processing, which must not be quantised."""

    @property
    def cross_widths(self) -> list[int]:
        return [spec.kv_heads * spec.head_dim for spec in self.attention for _ in "kv"]

    @abstractmethod
    def encode(self, samples: Tensor) -> Tensor:
        """f32[samples] at 16 kHz to f32[frames, width]."""

    @abstractmethod
    def cross_cache(self, encoded: Tensor, start: Extent = 0) -> list[Tensor]:
        """Keys, then values, for each decoder layer. `encoded` begins at frame `start`."""

    @abstractmethod
    def hidden(self, tokens: Tensor, cache: KVCache, listen: Listen) -> Tensor: ...

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    def restrict(self, logits: Tensor, positions: Tensor) -> Tensor:
        """`logits` with the tokens ruled out that may not follow each of `positions`."""
        return logits

    def listen_to(self, cross: Sequence[Tensor]) -> Listen:
        """Cross attention over what `cross_cache` gave."""

        def listen(layer: int, q: Tensor) -> Tensor:
            keys, values = cross[2 * layer : 2 * layer + 2]
            return ops.attention(q, keys, values, head_dim=self.attention[layer].head_dim)

        return listen


class StreamingModel(SpeechModel):
    """A model whose encoder looks only as far as `usage.reach`."""

    recent_widths: Sequence[int]

    @abstractmethod
    def extend(
        self, samples: Tensor, skip: Extent, recent: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Encode the frames of `samples` after the first `skip`, which only feed the front end.

        `recent` is each encoder layer's keys, then values, for the frames before them. It is
        returned with the new frames added.
        """

    def encode(self, samples: Tensor) -> Tensor:
        return self.extend(samples, 0, ())[0]
