"""How many tokens of a prompt go into one submission, so that no GPU watchdog ends it."""

from collections import Counter
from collections.abc import Sequence

from ....export.language import AttentionSpec
from ..interface import PREFILL_CHUNK
from ..values import Value, as_value, maximum, minimum, select
from .project import TILE_TOKENS

MOST_WORK = 1 << 34
"""In bytes multiplied: 17 billion products of int8, or 4 billion of f32.

Linux's Mali driver, Panthor, ends a job after 5 seconds.
"""


def tokens_per_submission(
    weight_bytes: int, layers: Sequence[AttentionSpec], positions: Value
) -> Value:
    """Host code, for a prompt that ends at `positions`. A token reads `weight_bytes` of weights."""
    bytes_per_key: Counter[int] = Counter()
    for layer in layers:
        # Each head multiplies a key and a value, as f32.
        bytes_per_key[layer.window] += 2 * 4 * layer.heads * layer.head_dim * (1 + layer.sharers)
    work = as_value(max(weight_bytes, 1))
    for window, size in bytes_per_key.items():
        work += (minimum(positions, window) if window else positions) * size
    tokens = minimum(as_value(MOST_WORK) // work, PREFILL_CHUNK)
    return select(tokens < TILE_TOKENS, maximum(tokens, 1), tokens - tokens % TILE_TOKENS)
