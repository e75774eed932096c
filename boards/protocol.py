"""What a language module's `generate` entry takes and gives.

    generate(state: tensor<?xf32>, request: tensor<?xi32>) -> (state: tensor<?xf32>,
                                                              logits: tensor<?xVxf32>)

Each token is traced under the key `token` as soon as it is made.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

STEP_VERSION = 1
"""Of the entries in steps.py. A module and a runtime that differ in it refuse each other."""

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


StateKind = Literal["cache", "window", "tail", "matrix"]


class StatePart(NamedTuple):
    """One tensor of a model's state: rows of 32-bit words, whose meaning only the kernels know.

    A `cache` grows by a row for every `positions_per_row`, and can rewind: its leading rows serve
    for a prefix. Any other kind has `fixed_rows`, and serves only for the position it was left at:
    a sliding layer's `window`, a convolution's `tail`, or the `matrix` of gated delta attention.
    """

    name: str
    kind: StateKind
    row_words: int
    positions_per_row: int
    fixed_rows: int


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

    def encode(self) -> bytes:
        """Returns the bytes of the request tensor."""
        fields = vars(self) | {"prompt_length": len(self.prompt), "forced_length": len(self.forced)}
        words = [*(fields[name] for name in HEADER), *self.prompt, *self.forced]
        return np.array(words, "<i4").tobytes()
