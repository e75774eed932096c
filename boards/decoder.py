"""A decoder's prefill and decode steps over its in-place cache, as host code can call them."""

from collections.abc import Callable, Sequence

from ..export import primitives as p
from ..export.graph import Graph, trace
from ..export.language import AttentionSpec, recurrent_layers
from ..export.recurrent import DeltaSpec, RecurrentSpec
from ..export.shapes import Dim, DType, Extent, TensorType
from ..export.tensor import Tensor
from .cache import InPlaceCache, cache_layout, recurrent_layout
from .footprint import all_nodes, streamed_bytes
from .host import DeviceTensor, allocate, from_scalar
from .kernels.builder import Var, ceil_div, loop
from .kernels.interface import PREFILL_CHUNK, CacheLayout
from .kernels.values import Index, Value, as_value, minimum
from .kernels.vulkan.submissions import tokens_per_submission
from .lower import Module
from .protocol import StateKind, StatePart

TOKENS, PAST = Dim("tokens"), Dim("past")


class Decoder:
    """Traces `hidden(tokens, cache, *context)` once for a chunk of tokens and once for one token.

    `context` is what every step reads besides its cache, such as an encoder's keys and values.
    Without `chunked`, a prompt goes in token by token, which halves the code to compile.
    """

    def __init__(
        self,
        module: Module,
        attention: Sequence[AttentionSpec],
        hidden: Callable[..., Tensor],
        context: Sequence[TensorType] = (),
        *,
        chunked: bool = True,
    ) -> None:
        self.module, self._attention = module, attention
        self.chunk = PREFILL_CHUNK if chunked else 1
        recurrent = recurrent_layers(attention, hidden, *context)
        self.layouts = [cache_layout(spec, module.kernels) for spec in attention]
        self.layouts += [recurrent_layout(spec, module.kernels) for spec in recurrent.values()]
        buffers = self.state_types = [layout.type(_rows_dim(layout)) for layout in self.layouts]
        named = {f"attention.{at}": spec for at, spec in enumerate(attention)} | dict(recurrent)
        self.state_parts = list(map(_state_part, named, named.values(), self.layouts))

        def step(tokens: Tensor, *rest: Tensor) -> list[Tensor]:
            caches, count = len(attention), len(buffers)
            cache = InPlaceCache(attention, PAST, tokens.shape[0], rest[:caches], module.kernels)
            cache.carried.update(zip(recurrent, rest[caches:count], strict=True))
            return [hidden(tokens, cache, *rest[count:]), *cache.buffers, *cache.carried.values()]

        def prepare(tokens: Extent) -> Graph:
            return module.prepare(trace(step, TensorType([tokens], DType.I32), *buffers, *context))

        self.decode = prepare(1)
        self.prefill = prepare(TOKENS) if chunked else self.decode

    @property
    def checks_drafts(self) -> bool:
        """Whether a chunk gives each token the very bits that decoding it would.

        IREE may sum in another order for another shape, so every sum must be a kernel's.
        """
        has_own_sums = any(
            isinstance(x.primitive, p.Dot | p.Reduce) for x in all_nodes([self.decode])
        )
        return self.chunk > 1 and not has_own_sums and all(x.is_exact for x in self.layouts)

    def chunk_at(self, positions: Value) -> Index:
        """On a GPU, fewer tokens go in at once as each costs more, so that no watchdog fires."""
        if self.chunk == 1 or self.module.max_binding_bytes is None:
            return self.chunk
        return tokens_per_submission(streamed_bytes([self.decode]), self._attention, positions)

    def largest_extents(self, positions: int) -> dict[Dim, int]:
        """The steps' dynamic extents when the last chunk of `positions` is added."""
        tokens = min(self.chunk, positions)
        rows = {_rows_dim(x): -(-positions // x.positions_per_row) for x in self.layouts}
        return {TOKENS: tokens, PAST: positions - tokens} | rows


def _state_part(name: str, spec: AttentionSpec | RecurrentSpec, layout: CacheLayout) -> StatePart:
    kind: StateKind = "window" if layout.fixed_rows else "cache"
    if not isinstance(spec, AttentionSpec):
        kind = "matrix" if isinstance(spec, DeltaSpec) else "tail"
    return StatePart(name, kind, layout.row_words, layout.positions_per_row, layout.fixed_rows or 0)


def _rows_dim(layout: CacheLayout) -> Dim:
    return Dim(f"rows of {layout.positions_per_row}")


def _rows(layout: CacheLayout, positions: Index) -> Index:
    return layout.fixed_rows or as_value(ceil_div(positions, layout.positions_per_row))


class Run:
    """One sequence on the device. Each method writes host code where it is called."""

    def __init__(
        self,
        decoder: Decoder,
        state: Sequence[DeviceTensor],
        context: Sequence[DeviceTensor] = (),
        position: Index = 0,
    ) -> None:
        self._decoder, self._context, self._shapes = decoder, context, state
        self._buffers = [Var(buffer.value) for buffer in state]
        self.position = Var(as_value(position))
        """How many positions the cache holds."""

    @classmethod
    def empty(cls, decoder: Decoder, capacity: Index, context: Sequence[DeviceTensor]) -> "Run":
        state = [allocate([_rows(x, capacity), x.row_words]) for x in decoder.layouts]
        return cls(decoder, state, context)

    @property
    def state(self) -> list[DeviceTensor]:
        return [buffer for _, _, buffer in self._each_layer()]

    def prefill(self, tokens: DeviceTensor) -> DeviceTensor:
        """Adds one or more tokens, a chunk at a time, and gives the last one's hidden state."""
        count = tokens.extents[0]
        size = self._decoder.chunk_at(self.position.value + count)
        hidden = allocate(self._decoder.decode.outputs[0].shape.static())
        last = Var(hidden.value)
        for start in loop(0, count, size):
            length = 1 if self._decoder.chunk == 1 else minimum(count - start, size)
            made = self.prefill_chunk(tokens.rows(start, length)).rows(length - 1, 1)
            if self._decoder.module.max_binding_bytes is None:
                # IREE's threaded CPU driver would queue the commands of every chunk at once.
                made.wait()
            last.value = made.value
        return hidden.holding(last.value)

    def prefill_chunk(self, tokens: DeviceTensor) -> DeviceTensor:
        """Adds up to a chunk of tokens, and gives the hidden state of each."""
        return self._step(self._decoder.prefill, tokens)

    def decode(self, token: Value) -> DeviceTensor:
        """Adds one i32 token and gives its hidden state."""
        return self._step(self._decoder.decode, from_scalar(token))

    def choose(self, head: Graph, hidden: DeviceTensor, later: Index = 0) -> list[DeviceTensor]:
        """Calls one of a `Head`'s graphs, for the token that has `later` others after it."""
        return self._decoder.module.call(head, [hidden], {PAST: self.position.value - later})

    def restore(self, state: DeviceTensor, saved: Value, past: Value) -> None:
        """Takes the first `past` positions from what `save` gave at `saved` positions."""
        offset: Index = 0
        for layout, variable, buffer in self._each_layer():
            rows = _rows(layout, past)
            words = state.rows(offset, rows * layout.row_words)
            variable.value = buffer.with_rows(0, words.reshape([rows, layout.row_words])).value
            offset += _rows(layout, saved) * layout.row_words
        self.position.value = past

    def save(self) -> DeviceTensor:
        """Every layer's rows that are in use, end to end."""
        counts = [_rows(layout, self.position.value) for layout in self._decoder.layouts]
        words = [rows * x.row_words for rows, x in zip(counts, self._decoder.layouts, strict=True)]
        state = allocate([sum(words, as_value(0))])
        offset: Index = 0
        for (_, _, buffer), rows, size in zip(self._each_layer(), counts, words, strict=True):
            state = state.with_rows(offset, buffer.rows(0, rows).reshape([size]))
            offset += size
        return state

    def _each_layer(self) -> list[tuple[CacheLayout, Var, DeviceTensor]]:
        layers = zip(self._decoder.layouts, self._buffers, self._shapes, strict=True)
        return [(layout, var, shape.holding(var.value)) for layout, var, shape in layers]

    def _step(self, graph: Graph, tokens: DeviceTensor) -> DeviceTensor:
        arguments = [tokens, *self.state, *self._context]
        hidden, *buffers = self._decoder.module.call(graph, arguments, {PAST: self.position.value})
        for variable, buffer in zip(self._buffers, buffers, strict=True):
            variable.value = buffer.value
        self.position.value += tokens.extents[0]
        return hidden
