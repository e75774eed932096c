"""What a language module's `generate` entry takes and gives.

    generate(state: tensor<?xf32>, request: tensor<?xi32>) -> (state: tensor<?xf32>,
                                                              logits: tensor<?xVxf32>)

Each token is traced under the key `token` as soon as it is made.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

GENERATE = "generate"
TOKEN_TRACE = "token"
NON_FINITE = -1
"""Traced in place of a token when a logit is NaN or infinite. The run ends there."""

NO_STATE = "1xf32=0"
"""The runner's `--input` for a request that starts at position 0."""

HEADER = (
    "saved",
    "past",
    "prompt_length",
    "forced_length",
    "max_tokens",
    "ignore_stops",
    "save_state",
    "logit_rows",
)
"""The words that open a request. The prompt's ids follow, then the forced ids, then any padding."""


@dataclass(frozen=True)
class Request:
    """One call of `generate`. The caller keeps ids and positions within the model's limits."""

    prompt: Sequence[int]
    """The ids that follow the `past` positions; at least one."""
    max_tokens: int
    """The most tokens to make, a stop token included; 0 only fills the cache."""
    saved: int = 0
    """How many positions the incoming state holds."""
    past: int = 0
    """How many of them to keep. Fewer than `saved` needs a module that can rewind."""
    forced: Sequence[int] = ()
    """Fed in place of the model's own first choices, which are still traced."""
    ignore_stops: bool = False
    save_state: bool = False
    """Return the cache. It holds the prompt and every token made but the last."""
    logit_rows: int = 0
    """Return the logits of this many first steps."""

    @property
    def words(self) -> int:
        return len(HEADER) + len(self.prompt) + len(self.forced)

    def encode(self, words: int | None = None) -> bytes:
        """The request tensor's bytes, padded to `words` for a runner that was started early."""
        fields = vars(self) | {"prompt_length": len(self.prompt), "forced_length": len(self.forced)}
        tensor = np.zeros(words or self.words, "<i4")
        tensor[: self.words] = [*(fields[name] for name in HEADER), *self.prompt, *self.forced]
        return tensor.tobytes()
