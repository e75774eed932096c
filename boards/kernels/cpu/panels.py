"""A matrix product that unpacks its weights once, and then passes every token over them.

A panel is a run of one tile's blocks, unpacked onto the stack. It adds the same terms in the same
order as the other products, so it gives a token the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ....export.formats import BLOCK
from ..builder import Buffer, Var, ceil_div, local_array, loop, workgroup_id
from ..interface import PREFILL_CHUNK
from ..launch import Extents, Memory
from ..values import F32, I8, I32, Index, Value, as_value, const, fma, intrinsic, minimum
from .formats import TILE, Quantized, Record, Unpacked
from .isa import PanelShape
from .project import Product
from .rows import PerToken, Row
from .vectors import CACHE_LINE, ROUNDER, join, resize, spans, split

_PANEL_BYTES = 20 << 10
"""With the tokens that pass over it, this fills a first-level cache of 32 KiB."""
_TILES_PER_WORKGROUP = 2
"""An even number, so that no two workgroups of a gated product share a cache line."""


@dataclass(frozen=True)
class Panel:
    """For each block, and each band of `shape.rows` rows: their f32 scales, then their pieces."""

    format: Quantized
    shape: PanelShape

    @property
    def _piece_words(self) -> int:
        return self.format.isa.lanes

    @property
    def _scale_words(self) -> int:
        return self.shape.rows

    @property
    def band_words(self) -> int:
        return self._scale_words + self.shape.rows * BLOCK * self.format.dot.activation.bits // 32

    @property
    def block_words(self) -> int:
        return TILE // self.shape.rows * self.band_words

    def store(self, unpacked: Unpacked, panel: Buffer, at: Value) -> None:
        rows, width = self.shape.rows, self.shape.rows // self.format.dot.rows
        for n, piece in enumerate(unpacked.pieces):
            group, place = divmod(n, TILE // self.format.dot.rows)
            offset = self._scale_words + (group * width + place % width) * self._piece_words
            panel.store(at + (place // width * self.band_words + offset), piece.bitcast(I32))
        scales = unpacked.scales()
        assert scales is not None
        for band, part in enumerate(split(scales, rows)):
            panel.store(at + band * self.band_words, part.bitcast(I32))

    def _pieces(self, at: Value) -> list[Value]:
        starts = range(self._scale_words, self.band_words, self._piece_words)
        return [at + start for start in starts]

    def _load(self, panel: Buffer, at: Value) -> Value:
        return panel.load(at, self._piece_words).bitcast(self.format.dot.activation)

    def input_scales(self, words: Buffer, blocks: Sequence[Value]) -> Value:
        return words.load(self.format.scale_word(blocks[0]), len(blocks)).bitcast(F32)

    def to_registers(self, totals: Sequence[Value]) -> Sequence[Value]:
        """Rearranges each token's totals as `add_block` keeps them. Doing so twice undoes it."""
        return totals

    def add_block(
        self,
        totals: Sequence[Var],
        panel: Buffer,
        at: Value,
        words: Buffer,
        blocks: Sequence[Value],
    ) -> None:
        pieces = (self._load(panel, start) for start in self._pieces(at))
        rows = self.shape.rows
        band = Unpacked(rows, pieces, lambda: panel.load(at, rows).bitcast(F32))

        def input_scales() -> list[Value]:
            return [
                self.input_scales(words, blocks).shuffle([n] * rows) for n in range(len(blocks))
            ]

        together = input_scales if self.format.dot.is_seeded else None
        terms = self.format.multiply_unpacked([band], words, blocks, together)
        for total, term in zip(totals, terms, strict=True):
            total.value = term.added_to(total.value)


def _zip_pairs(first: Value, second: Value) -> list[Value]:
    """Transposes each 2 by 2 square of pairs of lanes."""
    lanes = first.type.lanes
    return [
        first.shuffle(
            [x + half + n for x in range(0, lanes, 4) for n in (0, 1, lanes, lanes + 1)], second
        )
        for half in (0, 2)
    ]


class I8mmPanel(Panel):
    """`smmla` multiplies 2 tokens by 2 rows over 8 columns, and sums into a 2 by 2 square.

    A pair of rows has each scale twice, and then the pairs' pieces follow for each 8 columns.
    """

    @property
    def _scale_words(self) -> int:
        return 2 * TILE

    def store(self, unpacked: Unpacked, panel: Buffer, at: Value) -> None:
        for start in range(self._scale_words, self.band_words, 2 * TILE):
            left, right = (
                join([next(unpacked.pieces).bitcast(I32) for _ in range(4)]) for _ in "lr"
            )
            both = left.shuffle([row + side for row in range(TILE) for side in (0, TILE)], right)
            panel.store(at + start, both)
        scales = unpacked.scales()
        assert scales is not None
        panel.store(at, scales.shuffle([n // 4 * 2 + n % 2 for n in range(2 * TILE)]).bitcast(I32))

    def to_registers(self, totals: Sequence[Value]) -> Sequence[Value]:
        return _zip_pairs(*totals)

    def add_block(
        self,
        totals: Sequence[Var],
        panel: Buffer,
        at: Value,
        words: Buffer,
        blocks: Sequence[Value],
    ) -> None:
        format, pieces = self.format, iter(self._pieces(at))
        sums = [_zip_pairs(*(format.seed(words, block, 0) for block in blocks))[0]] * (TILE // 2)
        for start in (0, 4):
            for inputs in _zip_pairs(*(words.load(block + start, 4) for block in blocks)):
                for pair, total in enumerate(sums):
                    operands = total, inputs.bitcast(I8), self._load(panel, next(pieces))
                    sums[pair] = format.isa.pin(
                        intrinsic("llvm.aarch64.neon.smmla", I32[4], *operands)
                    )
        scale = self.input_scales(words, blocks).shuffle([0, 0, 1, 1])
        for half, so_far in enumerate(totals):
            added = []
            for pair, total in zip(range(half, TILE // 2, 2), split(so_far.value, 4), strict=True):
                term = (sums[pair].bitcast(F32) - ROUNDER) * scale
                added.append(fma(term, panel.load(at + 4 * pair, 4).bitcast(F32), total))
            so_far.value = join(added)


@dataclass(frozen=True)
class PrepareGroups(PerToken):
    """Prepares tokens for a panel: block by block, those that it multiplies together adjoin.

    For a seeded dot product, the first of them has all their scales.
    """

    row: Row
    format: Quantized
    group: int

    def run(self, memory: Memory, extents: Extents) -> None:
        format, words = self.format, memory["prepared"].view(I32)
        for token in self.tokens(extents):
            read, place = self.row.reader(memory, token), token % self.group
            for offset, count in spans(self.row.width, BLOCK):
                block = token // self.group * self.row.blocks + offset // BLOCK
                first = block * (self.group * format.input_words)
                at = first + place * format.input_words
                format.prepare(resize(read(offset, count), BLOCK), words, at)
                if format.dot.is_seeded:
                    words.store(format.scale_word(first) + place, words.load(format.scale_word(at)))


@dataclass(frozen=True)
class PanelProduct(Product):
    """Takes tokens from `PrepareGroups`. What completes the last group is garbage, and dropped."""

    @property
    def _panel(self) -> Panel:
        assert isinstance(self.format, Quantized) and self.isa.panel
        return (I8mmPanel if self.isa.panel.uses_i8mm else Panel)(self.format, self.isa.panel)

    @property
    def _span(self) -> int:
        """The blocks of a panel."""
        panels = -(-self.row.blocks // (_PANEL_BYTES // (4 * self._panel.block_words)))
        return -(-self.row.blocks // panels)

    def workgroups(self, extents: Extents) -> Sequence[Index]:
        return [
            ceil_div(self.tiles, _TILES_PER_WORKGROUP),
            ceil_div(extents["tokens"], PREFILL_CHUNK),
        ]

    def run(self, memory: Memory, extents: Extents) -> None:
        first_tile, start = workgroup_id(0) * _TILES_PER_WORKGROUP, workgroup_id(1) * PREFILL_CHUNK
        count = minimum(extents["tokens"] - start, PREFILL_CHUNK)
        totals = local_array(F32, (PREFILL_CHUNK + self._panel.shape.tokens) * TILE)
        panel = local_array(I32, self._span * self._panel.block_words)
        for tile in loop(first_tile, minimum(first_tile + _TILES_PER_WORKGROUP, self.tiles)):
            for token in loop(0, count + self._panel.shape.tokens):
                totals.store(token * TILE, const(0, F32[TILE]))
            for block in loop(0, self.row.blocks, self._span):
                self._add_panel(memory, panel, totals, tile, block, start, count)
            for token in loop(0, count):
                self.finish(memory, totals.load(token * TILE, TILE), start + token, tile)

    def _add_panel(
        self,
        memory: Memory,
        panel: Buffer,
        totals: Buffer,
        tile: Value,
        first_block: Value,
        start: Value,
        count: Value,
    ) -> None:
        layout, format = self._panel, self._panel.format
        rows, tokens = layout.shape.rows, layout.shape.tokens
        weights, words = memory["weights"].view(I8), memory["prepared"].view(I32)
        blocks = minimum(self.row.blocks - first_block, self._span)
        records = tile * self.tile_bytes + first_block * format.record_bytes
        # Unpacking and every pass each fetch a share of the next panel, so memory is never idle.
        bands, each_pass = TILE // rows, layout.shape.prefetches
        unpacking = max(1, -(-format.record_bytes // CACHE_LINE) - bands * each_pass)
        requests = as_value(ceil_div(count, tokens)) * (bands * each_pass) + unpacking
        stride = (requests + (format.record_bytes - 1)) // requests
        fetched = Var(records + blocks * format.record_bytes)

        def fetch_ahead(lines: int) -> None:
            for _ in range(lines):
                weights.prefetch(fetched.value, self.isa.prefetch_level)
                fetched.value += stride

        for block in loop(0, blocks):
            fetch_ahead(unpacking)
            record = Record(weights, records + block * format.record_bytes)
            layout.store(format.unpack(record), panel, block * layout.block_words)
        for first in loop(0, count, tokens):
            for band in loop(0, TILE // rows):
                places = [(first + n) * TILE + band * rows for n in range(tokens)]
                sums = [
                    Var(x) for x in layout.to_registers([totals.load(at, rows) for at in places])
                ]
                for block in loop(0, blocks):
                    fetch_ahead(each_pass)
                    at = block * layout.block_words + band * layout.band_words
                    offset = (start + first) * self.token_words + (first_block + block) * (
                        tokens * format.input_words
                    )
                    inputs = [offset + n * format.input_words for n in range(tokens)]
                    layout.add_block(sums, panel, at, words, inputs)
                for at, total in zip(
                    places, layout.to_registers([x.value for x in sums]), strict=True
                ):
                    totals.store(at, total)
