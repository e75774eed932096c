"""The work of the recurrent layers' kernels, which is the same on a CPU and a GPU.

Both keep enough to take back the last step, if it had at most `DRAFT_ROWS` tokens. So drafts can be
checked, and a step can be made again, although such state cannot otherwise rewind.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from ...export.recurrent import UNIT_EPS, ConvolutionSpec, DeltaSpec
from ...export.shapes import TensorType
from ...export.tensor import Tensor
from .builder import Binding, Buffer, Var, loop, when
from .interface import DRAFT_ROWS, CacheLayout, Convolution, DeltaAttention
from .launch import Extents, Memory, Program
from .values import F32, I32, INDEX, Index, Value, const, fma, math, maximum, minimum, select

# A step reads the last step's entries while it writes its own.
_LOG_ENTRIES = 2 * DRAFT_ROWS


class Worker(ABC):
    """A CPU core's loop, which takes `lanes` columns at once, or a GPU thread, which takes one."""

    lanes: int = 0

    @abstractmethod
    def view(self, binding: Binding) -> Buffer: ...

    def zero(self) -> Value:
        return const(0, F32[self.lanes])


def _ring_rows(spec: ConvolutionSpec) -> int:
    return spec.taps - 1 + DRAFT_ROWS


def ring_layout(spec: ConvolutionSpec) -> CacheLayout:
    """A convolution's state is a ring of its inputs, a row for each position."""
    return CacheLayout(spec.channels, fixed_rows=_ring_rows(spec), is_exact=True)


def launch_convolution(program: Program, op: Convolution) -> tuple[Tensor, Tensor]:
    operands = {"x": op.x, "weight": op.weight, "bias": op.bias, "state": op.state}
    results = {"y": op.x.type, "state": None}
    y, state = program.launch(operands, results, tokens=op.x.shape[0], past=op.past)
    return y, state


def launch_delta(program: Program, normalize: Program, op: DeltaAttention) -> tuple[Tensor, Tensor]:
    """`normalize` takes each head of each token as a row."""
    tokens = op.qkv.shape[0]
    operands = {"qkv": op.qkv, "decay": op.decay, "beta": op.beta, "state": op.state}
    result = {"y": TensorType([tokens, op.spec.values_width])}
    heads, state = program.launch(operands, {**result, "state": None}, tokens=tokens, past=op.past)
    operands = {"x": heads, "norm_weight": op.norm.weight}
    return normalize.launch(operands, result, tokens=tokens * op.spec.heads)[0], state


def convolve(
    spec: ConvolutionSpec, worker: Worker, channel: Value, memory: Memory, extents: Extents
) -> None:
    x, weight, ring, y = (worker.view(memory[name]) for name in ("x", "weight", "state", "y"))
    past, rows, lanes = extents["past"], _ring_rows(spec), worker.lanes

    def at(row: Index) -> Value:
        return channel + row * spec.channels

    weights = [weight.load(at(tap), lanes) for tap in range(spec.taps)]
    bias = worker.view(memory["bias"]).load(channel, lanes) if "bias" in memory else worker.zero()
    tail = [
        Var(select(past >= age, ring.load(at((past + (rows - age)) % rows), lanes), 0.0))
        for age in range(spec.taps - 1, 0, -1)
    ]
    for token in loop(0, extents["tokens"]):
        inputs, total = [*(each.value for each in tail), x.load(at(token), lanes)], bias
        for value, factor in zip(inputs, weights, strict=True):
            total = fma(value, factor, total)
        y.store(at(token), total)
        ring.store(at((past + token) % rows), inputs[-1])
        for each, value in zip(tail, inputs[1:], strict=True):
            each.value = value


@dataclass(frozen=True)
class DeltaLayout:
    """The state of gated delta attention: a block for each group of workers, then the heads' logs.

    A worker holds `rows` rows of its columns of a head's matrix, as they were at some position no
    later than the cache's end. A log of the changes since then brings them up to date. Its slots
    are those rows, then its part of each entry of the log, then that position.
    """

    spec: DeltaSpec
    rows: int
    width: int
    """The words in one slot of a block."""
    blocks: int

    @property
    def block_words(self) -> int:
        return (self.rows + _LOG_ENTRIES + 1) * self.width

    @property
    def cache_layout(self) -> CacheLayout:
        logs = self.spec.heads * _LOG_ENTRIES * self._entry_words
        return CacheLayout(self.blocks * self.block_words + logs, fixed_rows=1, is_exact=True)

    @property
    def _entry_words(self) -> int:
        return self.spec.key_dim + 1

    def entry(self, head: Value, position: Value) -> Value:
        """Where the head's log has that position's key, which its decay follows."""
        entry = head * _LOG_ENTRIES + position % _LOG_ENTRIES
        return entry * self._entry_words + self.blocks * self.block_words


class DeltaWorker(Worker):
    head: Value
    column: Value
    start: Value
    """Where its first slot is in the state."""

    @abstractmethod
    def rows(self) -> Iterable[tuple[Index, Index]]:
        """Each of its slots that holds a row of the matrix, and which row that is."""

    @abstractmethod
    def get(self, slot: Index) -> Value:
        """Reads its working copy of the matrix."""

    @abstractmethod
    def set(self, slot: Index, value: Value) -> None: ...

    def total(self, part: Value) -> Value:
        """The sum over all the workers that share these columns."""
        return part

    def fetch_ahead(self, state: Buffer, slot: Index) -> None:
        """Called for each row while the working copy is multiplied, when memory is idle."""


class DeltaRule:
    """One worker's part of a step. A token gets the same bits however the steps are cut."""

    def __init__(self, layout: DeltaLayout, worker: DeltaWorker, memory: Memory) -> None:
        self._layout, self._spec, self._worker = layout, layout.spec, worker
        self._qkv, self._decay, self._beta, self._state, self._y = (
            worker.view(memory[name]) for name in ("qkv", "decay", "beta", "state", "y")
        )

    def run(self, past: Value, tokens: Value) -> None:
        self._catch_up(past)
        may_be_drafts = tokens <= DRAFT_ROWS
        with when(may_be_drafts):
            self._save(past)
        for token in loop(0, tokens):
            key, decay, change = self._read_out(token)
            with when(may_be_drafts):
                self._log(past + token, key, decay, change)
            with when(~may_be_drafts | (token + 1 < tokens)):
                self._update(self._qkv, key, decay, change)
        with when(~may_be_drafts):
            self._save(past + tokens)

    def _slot(self, slot: Index) -> Value:
        return self._worker.start + slot * self._layout.width

    def _log_slot(self, position: Value) -> Value:
        return self._slot(position % _LOG_ENTRIES + self._layout.rows)

    def _position_slot(self) -> Value:
        return self._slot(self._layout.rows + _LOG_ENTRIES)

    def _catch_up(self, past: Value) -> None:
        worker, state = self._worker, self._state
        for slot, _ in worker.rows():
            worker.set(slot, select(past > 0, state.load(self._slot(slot), worker.lanes), 0.0))
        saved = state.load(self._position_slot()).bitcast(I32).to(INDEX)
        # A new sequence finds garbage here.
        first = minimum(maximum(saved, maximum(past - DRAFT_ROWS, 0)), past)
        for position in loop(first, past):
            key = self._layout.entry(worker.head, position)
            change = state.load(self._log_slot(position), worker.lanes)
            self._update(state, key, state.load(key + self._spec.key_dim), change)

    def _save(self, position: Value) -> None:
        for slot, _ in self._worker.rows():
            self._state.store(self._slot(slot), self._worker.get(slot))
        self._state.store(self._position_slot(), position.to(I32).bitcast(F32))

    def _log(self, position: Value, key: Value, decay: Value, change: Value) -> None:
        worker, entry = self._worker, self._layout.entry(self._worker.head, position)
        self._state.store(self._log_slot(position), change)
        with when(worker.column.eq(0)):
            self._state.store(entry + self._spec.key_dim, decay)
            for _, row in worker.rows():
                self._state.store(entry + row, self._qkv.load(key + row))

    def _update(self, keys: Buffer, key: Value, decay: Value, change: Value) -> None:
        worker = self._worker
        for slot, row in worker.rows():
            worker.set(slot, fma(keys.load(key + row), change, worker.get(slot) * decay))

    def _read_out(self, token: Value) -> tuple[Value, Value, Value]:
        """Stores a token's result. Returns where its key is, and how it changes the matrix.

        Queries and keys are used as they come, and only the sums are scaled to unit length.
        """
        spec, worker, qkv = self._spec, self._worker, self._qkv
        start = token * (2 * spec.keys_width + spec.values_width)
        query = start + worker.head // (spec.heads // spec.key_heads) * spec.key_dim
        key, column = query + spec.keys_width, worker.head * spec.value_dim + worker.column
        sums = [Var(worker.zero()) for _ in range(2)] + [Var(const(0, F32)) for _ in range(3)]
        for slot, row in worker.rows():
            q, k, held = qkv.load(query + row), qkv.load(key + row), worker.get(slot)
            worker.fetch_ahead(self._state, slot)
            products = (q, held), (k, held), (q, q), (k, k), (q, k)
            for total, (a, b) in zip(sums, products, strict=True):
                total.value = fma(a, b, total.value)
        asked, recalled, qq, kk, qk = (worker.total(total.value) for total in sums)
        q_scale, k_scale = (1.0 / math("sqrt", squares + UNIT_EPS) for squares in (qq, kk))
        decay, beta = (x.load(token * spec.heads + worker.head) for x in (self._decay, self._beta))
        value = qkv.load(start + 2 * spec.keys_width + column, worker.lanes)
        change = fma(recalled, -(decay * k_scale), value) * (beta * k_scale)
        result = fma(change, qk, asked * decay) * (q_scale * spec.key_dim**-0.5)
        self._y.store(token * spec.values_width + column, result)
        return key, decay, change
