"""Matrix products and embedding look-ups over tiled weights.

Both products add up a row in the same order, so a token's result does not depend on whether it
was decoded alone or in a chunk.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from ..builder import Buffer, Var, ceil_div, loop, when, workgroup_id
from ..interface import Activation, Columns
from ..launch import Extents, Memory
from ..maths import activate
from ..values import F32, I32, INDEX, Index, Value, as_value, const, maximum, minimum, select
from .formats import Block, Format
from .rows import Input, Rows
from .shader import (
    MOST_WORKGROUPS,
    TEAM,
    Shader,
    across_lanes,
    barrier,
    exp,
    shared_array,
    thread_id,
    view,
)
from .tiles import PAIRS, TILE_ROWS, Shard

SLICES = TEAM // PAIRS
"""Lanes that share a pair of rows, each taking every fourth block."""

TILE_TOKENS = 8
"""Tokens that share each load of weights. With more, a thread outgrows Valhall's 64 registers."""

_THREADS = 64
# Enough workgroups to fill a Mali. Past that, each takes more tiles and so encodes x less often.
_ENOUGH_WORKGROUPS, _MOST_ROUNDS = 32, 8


@dataclass(frozen=True)
class Encoded:
    """Activations as the weights' format multiplies them, indexed by token * blocks + block."""

    vectors: Buffer
    scales: Buffer | None

    @classmethod
    def bound(cls, memory: Memory, format: Format) -> "Encoded":
        scales = view(memory["scales"], F32) if format.has_scales else None
        return cls(view(memory["encoded"], format.input_type), scales)

    def load(self, at: Value) -> Block:
        vectors = [self.vectors.load(at * 2 + half) for half in range(2)]
        return Block(vectors, self.scales.load(at) if self.scales else None)

    def fill(
        self, memory: Memory, x: Input, format: Format, token: Index, threads: int, row: Index
    ) -> None:
        """Encodes a token of `x` into one of its rows."""
        blocks, quads = format.blocks(x.width), format.columns // 4
        read = x.reader(memory, token, blocks * format.columns)
        for block in loop(thread_id(), blocks, threads):
            at = row * blocks + block
            encoded = format.encode([read(block * quads + quad) for quad in range(quads)])
            for half, values in enumerate(encoded.vectors):
                self.vectors.store(at * 2 + half, values)
            if self.scales and encoded.scale is not None:
                self.scales.store(at, encoded.scale)


@dataclass(frozen=True)
class Encode(Shader):
    """Norms and encodes each token once, for a matrix product."""

    x: Input
    format: Format

    def grid(self, extents: Extents) -> list[Index]:
        return [extents["tokens"]]

    def run(self, memory: Memory, extents: Extents) -> None:
        for token in self.tasks(0, extents):
            Encoded.bound(memory, self.format).fill(
                memory, self.x, self.format, token, self.threads, token
            )


def _bounded_exp(x: Value) -> Value:
    # Vulkan leaves division by more than 2^126 undefined.
    return exp(minimum(80.0, x))


@dataclass(frozen=True)
class Output:
    """What follows the sums: bias, activation, gating and residual."""

    columns: Columns
    activation: Activation | None
    gated: bool

    def write(self, memory: Memory, token: Value, pair: Value, sums: Sequence[Value]) -> None:
        count = self.columns.count
        if self.gated:
            with when(pair < count):
                gate = self._activated(memory, sums[0], pair)
                self._store(memory, token, pair, gate * _biased(memory, sums[1], count + pair))
            return
        for row, total in enumerate(sums):
            column = pair * 2 + (row + self.columns.first)
            with when(pair * 2 + row < count):
                self._store(memory, token, column, self._activated(memory, total, column))

    def _activated(self, memory: Memory, total: Value, row: Value) -> Value:
        return activate(self.activation, _biased(memory, total, row), _bounded_exp)

    def _store(self, memory: Memory, token: Value, column: Value, value: Value) -> None:
        at = token * self.columns.total + column
        if "residual" in memory:
            value += view(memory["residual"], F32).load(at)
        view(memory["y"], F32).store(at, value)


def _biased(memory: Memory, total: Value, row: Value) -> Value:
    return total + view(memory["bias"], F32).load(row) if "bias" in memory else total


@dataclass(frozen=True)
class _Product(Shader):
    """A team for each tile. Lane = slice * PAIRS + pair."""

    shard: Shard
    output: Output

    @property
    def threads(self) -> int:
        return max(self.subgroup, _THREADS)

    @property
    def groups(self) -> int:
        """Runs of tiles that a workgroup does at once."""
        return -(-self.shard.tiles // (self.threads // TEAM))

    def multiply(
        self, memory: Memory, inputs: Encoded, group: Value, tokens: Sequence[Value], limit: Index
    ) -> None:
        """Writes the group's outputs for those of `tokens` that are below `limit`."""
        shard, thread = self.shard, thread_id()
        tile = group * (self.threads // TEAM) + thread // TEAM
        pair, slice_ = thread % PAIRS, thread // PAIRS % SLICES
        # Spare teams and tokens repeat the last one, so that every lane reaches the shuffles.
        rows = [minimum(token, limit - 1) for token in tokens]
        sums = self.sums(memory, inputs, minimum(tile, shard.tiles - 1), pair, slice_, rows)
        # Every slice has every sum now, so they take a token each.
        for start in range(0, len(tokens), SLICES):
            token, choices = tokens[start] + slice_, sums[start : start + SLICES]
            mine = [_choose(slice_, [each[row] for each in choices]) for row in range(2)]
            with when((tile < shard.tiles) & (token < limit)):
                self.output.write(memory, token, (shard.first_tile + tile) * PAIRS + pair, mine)

    def sums(
        self,
        memory: Memory,
        inputs: Encoded,
        tile: Value,
        pair: Value,
        slice_: Value,
        tokens: Sequence[Value],
    ) -> list[list[Value]]:
        shard, format = self.shard, self.shard.format
        sums = [[Var(const(0, F32)) for _ in range(2)] for _ in tokens]
        for block in loop(slice_, shard.blocks, SLICES):
            weights = shard.pair(memory["weights"], tile, block, pair)
            for token, totals in zip(tokens, sums, strict=True):
                values = inputs.load(token * shard.blocks + block)
                for total, row in zip(totals, weights, strict=True):
                    total.value = format.accumulate(total.value, row, values)
        return [[across_lanes(t.value, SLICES, PAIRS) * format.unit for t in row] for row in sums]


def _choose(index: Value, choices: Sequence[Value]) -> Value:
    later = list(enumerate(choices))[1:]
    return reduce(
        lambda chosen, each: select(index.eq(each[0]), each[1], chosen), later, choices[0]
    )


@dataclass(frozen=True)
class MatrixVector(_Product):
    """One token. Each workgroup encodes x for itself, which saves a dispatch."""

    x: Input

    def grid(self, extents: Extents) -> list[Index]:
        rounds = min(max(self.groups // _ENOUGH_WORKGROUPS, 1), _MOST_ROUNDS)
        return [min(-(-self.groups // rounds), MOST_WORKGROUPS)]

    def shared_input(self, memory: Memory, token: Index) -> Encoded:
        format, blocks = self.shard.format, self.shard.blocks
        scales = shared_array(F32, blocks) if format.has_scales else None
        inputs = Encoded(shared_array(format.input_type, 2 * blocks), scales)
        inputs.fill(memory, self.x, format, token, self.threads, 0)
        barrier()
        return inputs

    def run(self, memory: Memory, extents: Extents) -> None:
        inputs = self.shared_input(memory, 0)
        for group in loop(workgroup_id(0), self.groups, self.grid(extents)[0]):
            self.multiply(memory, inputs, group, [as_value(0)], 1)


@dataclass(frozen=True)
class MatrixProduct(_Product):
    """Any number of encoded tokens. Neighbouring workgroups read the same weights."""

    tile_tokens: int

    def grid(self, extents: Extents) -> list[Index]:
        return [ceil_div(extents["tokens"], self.tile_tokens), self.groups]

    def run(self, memory: Memory, extents: Extents) -> None:
        inputs = Encoded.bound(memory, self.shard.format)
        for group in self.tasks(1, extents):
            for run in self.tasks(0, extents):
                tokens = [run * self.tile_tokens + each for each in range(self.tile_tokens)]
                self.multiply(memory, inputs, group, tokens, extents["tokens"])


@dataclass(frozen=True)
class Embed(Shader):
    """The rows that lie in one shard, a workgroup for each id. Ids out of range are clamped."""

    shard: Shard
    rows: int
    width: int

    def grid(self, extents: Extents) -> list[Index]:
        return [extents["tokens"]]

    def run(self, memory: Memory, extents: Extents) -> None:
        first, tiles = self.shard.first_tile, self.shard.tiles
        for token in self.tasks(0, extents):
            given = view(memory["ids"], I32).load(token)
            row = minimum(maximum(given, 0), self.rows - 1).to(INDEX)
            with when((row >= first * TILE_ROWS) & (row < (first + tiles) * TILE_ROWS)):
                self._copy(memory, token, row - first * TILE_ROWS)

    def _copy(self, memory: Memory, token: Value, row: Value) -> None:
        shard, format, stored = self.shard, self.shard.format, memory["weights"]
        y = Rows(memory["y"], self.width)
        for block in loop(thread_id(), shard.blocks, self.threads):
            both = shard.pair(stored, row // TILE_ROWS, block, row // 2 % PAIRS)
            values = [_choose(row % 2, x) for x in zip(*map(format.decode, both), strict=True)]
            for quad, four in enumerate(values):
                y.store(token, block * len(values) + quad, four)
