"""The output head: from hidden states to the greedy choice and the logits."""

from collections.abc import Callable

from ..export import ops
from ..export.graph import Graph, trace
from ..export.ops.capping import uncapped
from ..export.shapes import Dim, DType, Extent, TensorType
from ..export.tensor import Tensor, apply
from .decoder import PAST, Decoder, Run
from .host import DeviceTensor, allocate
from .kernels.builder import Var, loop, when
from .kernels.values import Index, Value, as_value, maximum

_ROWS = Dim("rows")


class Head:
    """`restrict` is given the logits and their token's position, and changes only the choice."""

    def __init__(
        self,
        decoder: Decoder,
        logits: Callable[[Tensor], Tensor],
        restrict: Callable[[Tensor, Extent], Tensor] | None = None,
    ) -> None:
        self._module, self._logits, self._restrict = decoder.module, logits, restrict
        self._width = decoder.decode.outputs[0].shape.fixed(1)
        self.exact = self._prepare(self._choose_exactly, 1)
        """For one token. It gives the id and the logits."""
        self.vocab_size = self.exact.outputs[1].shape.fixed(1)
        self.quick = self._prepare_quick(1)
        """The same in two stages and without the logits, if the plan has a shortlist."""
        self._many = None
        if decoder.checks_drafts:
            self._many = self._prepare(self._choose_exactly, _ROWS), self._prepare_quick(_ROWS)

    def step(self, run: Run, token: Value, exact: Value) -> list[DeviceTensor]:
        """Decodes a token. Returns the id and the logits, which may be garbage unless `exact`."""
        if self.quick is None:
            return run.choose(self.exact, run.decode(token))
        if self._module.max_binding_bytes is not None:
            # On a GPU, a branch between the layers and the head would cost a second submission.
            return self._either(
                1, exact, self.exact, self.quick, lambda head: run.choose(head, run.decode(token))
            )
        hidden = run.decode(token)
        return self._either(1, exact, self.exact, self.quick, lambda head: run.choose(head, hidden))

    def choose_last(
        self, run: Run, hidden: DeviceTensor, rows: Value, exact: Value
    ) -> list[DeviceTensor]:
        """Returns the same for each of the last `rows` tokens of a chunk."""
        if self._many:
            first = hidden.extents[0] - rows
            return self._either(
                rows, exact, *self._many, lambda head: run.choose(head, hidden.rows(first, rows))
            )
        tables = self._blank(rows)
        filled = [Var(table.value) for table in tables]
        for row in loop(0, rows):
            later = rows - row - 1
            chosen = run.choose(self.exact, hidden.rows(hidden.extents[0] - later - 1, 1), later)
            for table, so_far, part in zip(tables, filled, chosen, strict=True):
                so_far.value = table.holding(so_far.value).with_rows(row, part).value
        return [table.holding(x.value) for table, x in zip(tables, filled, strict=True)]

    def _blank(self, rows: Index) -> tuple[DeviceTensor, DeviceTensor]:
        count = rows if isinstance(rows, int) else maximum(rows, 1)
        return allocate([count], DType.I32), allocate([count, self.vocab_size])

    def _either(
        self,
        rows: Index,
        exact: Value,
        full: Graph,
        quick: Graph | None,
        call: Callable[[Graph], list[DeviceTensor]],
    ) -> list[DeviceTensor]:
        ids, logits = self._blank(rows)
        chosen, scores, is_wanted = Var(ids.value), Var(logits.value), as_value(rows) > 0
        with when(is_wanted & exact.ne(0) if quick else is_wanted):
            # Copied, because IREE loses the offset of a result that a branch gives directly.
            best, made = call(full)
            chosen.value, scores.value = (
                ids.with_rows(0, best).value,
                logits.with_rows(0, made).value,
            )
        if quick:
            with when(is_wanted & exact.eq(0)):
                chosen.value = ids.holding(chosen.value).with_rows(0, call(quick)[0]).value
        return [ids.holding(chosen.value), logits.holding(scores.value)]

    def _prepare(self, choose: Callable[[Tensor], list[Tensor]], rows: Extent) -> Graph:
        return self._module.prepare(trace(choose, TensorType([rows, self._width])))

    def _prepare_quick(self, rows: Extent) -> Graph | None:
        return self._prepare(self._choose_quickly, rows) if self._module.plan.shortlist else None

    def _choose_exactly(self, hidden: Tensor) -> list[Tensor]:
        scores = self._logits(hidden)
        return [ops.greedy(self._restrict(scores, PAST - 1) if self._restrict else scores), scores]

    def _choose_quickly(self, hidden: Tensor) -> list[Tensor]:
        kernels, shortlist = self._module.kernels, self._module.plan.shortlist
        x, table = uncapped(self._logits(hidden)).node.operands
        assert kernels and shortlist and table.parameter
        correction = ops.linear(ops.linear(x, apply(shortlist.basis)), apply(shortlist.correction))
        estimates = correction + ops.linear(x, apply(shortlist.coarse))
        return [kernels.greedy_among(x, table.parameter, estimates, shortlist.groups)]
