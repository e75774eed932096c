"""What a speech model looks like to the rest of skdeploy: an encoder and a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from pydantic import BaseModel

from .. import ops
from ..language import AttentionSpec, KVCache
from ..shapes import Extent
from ..tensor import Tensor

SAMPLE_RATE = 16_000
RULED_OUT = -1e30
"""Added to the logit of a token that may not be chosen. An infinite one would mean a fault."""

Listen = Callable[[int, Tensor], Tensor]
"""Cross attention: a layer's index and its queries give [tokens, heads * head_dim]."""


class Reach(BaseModel, frozen=True):
    """How far a streaming encoder looks around a frame, in frames."""

    frame_samples: int
    front_end: int
    """Earlier frames whose samples the convolutions read."""
    back: int
    """Earlier frames that a layer attends to."""
    ahead: int
    """Later frames that change the output, through all the layers."""


class Usage(BaseModel, frozen=True):
    """What a host must know to drive the model. A bundle's manifest stores it."""

    prompt: tuple[int | None, ...]
    """The decoder's first ids. None stands for a language that the model detects."""
    languages: dict[str, int] = {}
    """The id for each language code. It is the prompt's second."""
    first_timestamp: int | None = None
    """Ids from here on are not text, although the tokenizer would spell them."""
    max_samples: int
    """The longest piece of audio for one pass."""
    tokens_per_second: float
    """More than this is taken for a repetition loop."""
    reach: Reach | None = None
    """None for an encoder that needs the whole piece."""


class SpeechModel(ABC):
    """An encoder-decoder over traced tensors. Activations are flat: [frames or tokens, width]."""

    usage: Usage
    vocab_size: int
    max_positions: int
    attention: Sequence[AttentionSpec]
    """One for each decoder layer. Its cross attention has the same heads."""
    exact: Sequence[Tensor] = ()
    """Matrices of signal processing, which must not be quantised."""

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
