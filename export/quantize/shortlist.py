"""Plans a two-stage output head: a small estimate shortlists rows, and the real ones score them.

    estimate = x @ coarse.T + (x @ basis.T) @ correction.T

`coarse` has 2 bits a weight. Its errors are largest along the few directions that hidden states and
rows have in common, so those directions, the `basis`, get 8 bits in `correction`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..evaluation import evaluate
from ..formats import BLOCK, FORMATS
from ..graph import is_composite, trace
from ..language import LanguageModel
from ..ops.capping import uncapped
from ..ops.layers import LINEAR
from ..primitives import Parameter
from ..progress import Progress, silent
from ..shapes import DType, TensorType
from ..tensor import Tensor
from .blocks import Blocks, Floats, reciprocal, round_to_blocks, split_blocks
from .passages import HeldOut, PassageCache, hidden_states, read_passages
from .plan import Shortlist, WeightPlan

GROUP = 16
"""Rows are shortlisted this many neighbours at a time, as the kernels store them."""

FEWEST_GROUPS = 128
LEAST_SAVING = 0.04
"""The share of a token's bytes that a shortlist must save to be worth an approximation."""

_MARGIN = 4
"""The shortlist is this many times as long as the held-out text needed."""
_FITTED_PASSAGES = 2
_WIDEST_ROW = 8192
"""The second stage keeps its input in a kernel's small scratch memory."""
_SAMPLED_ROWS = 16_384
_ROWS_AT_ONCE = 256 * GROUP


def estimate_bytes(table: Parameter) -> float:
    rows, columns = table.shape
    return rows * (
        columns * FORMATS["q2"].bytes_per_weight + BLOCK * FORMATS["q8"].bytes_per_weight
    )


def saves_enough(
    table: Parameter, plan: WeightPlan, weights: int, groups: int = FEWEST_GROUPS
) -> bool:
    """Whether a shortlist of `groups` is worth having, in a model of that many weights."""
    rows, columns = table.shape
    size = FORMATS[plan.format].bytes_per_weight
    row_bytes = columns * FORMATS[plan.format_of(table)].bytes_per_weight
    saved = (rows - groups * GROUP) * row_bytes - estimate_bytes(table)
    return (
        plan.is_quantised
        and BLOCK < columns <= _WIDEST_ROW
        and saved >= LEAST_SAVING * weights * size
    )


def plan_shortlist(
    plan: WeightPlan, table: Parameter, weights: int, text: HeldOut, *, progress: Progress = silent
) -> WeightPlan:
    """Adds a shortlist to the plan, if one that misses no held-out token still saves enough."""
    progress("Measuring a two-stage head", 0, 0)
    model, (rows, columns) = text.model, table.shape
    passages = read_passages("calibration.txt", _FITTED_PASSAGES, text.tokenizer, model)
    fitted, held_out = (
        _head_inputs(model, x) for x in (hidden_states(model, passages), text.hidden)
    )
    if not (np.isfinite(fitted).all() and np.isfinite(held_out).all()):
        return plan  # The known answer will say what is wrong.
    exact = plan.blocks(table)
    basis, coarse, correction = _fit(exact, columns, fitted)
    worst = int(ranks(exact, basis, coarse, correction, held_out).max())
    groups = max(FEWEST_GROUPS, _MARGIN * (worst + 1))
    if not saves_enough(table, plan, weights, groups):
        return plan

    def matrix(part: str, values: Floats | Blocks, shape: Sequence[int]) -> Parameter:
        def load() -> Floats:
            return values.dequantize(shape[1]) if isinstance(values, Blocks) else values

        return Parameter(f"{table.name}:{part}", tuple(shape), load)

    shortlist = Shortlist(
        coarse=matrix("coarse", coarse, table.shape),
        basis=matrix("basis", basis, basis.shape),
        correction=matrix("correction", correction, [rows, BLOCK]),
        groups=groups,
        tested_steps=len(held_out),
        worst_rank=worst,
    )
    names = shortlist.coarse.name, shortlist.basis.name, shortlist.correction.name
    return replace(
        plan,
        formats={**plan.formats, names[0]: "q2", names[1]: "f32", names[2]: "q8"},
        calibrated={**plan.calibrated, table.name: exact, names[0]: coarse, names[2]: correction},
        shortlist=shortlist,
    )


def head_matrix(model: LanguageModel) -> Parameter | None:
    """Returns the matrix whose product gives the logits, if at most a soft cap follows it."""

    def forward(ids: Tensor) -> Tensor:
        return uncapped(model.logits(model.hidden(ids, PassageCache(model.attention, 1, 1))))

    [logits] = trace(forward, TensorType([1], DType.I32)).outputs
    is_plain = is_composite(logits, LINEAR) and len(logits.node.operands) == 2
    return logits.node.operands[1].parameter if is_plain else None


def _head_inputs(model: LanguageModel, hidden: Floats) -> Floats:
    graph = trace(lambda x: uncapped(model.logits(x)).node.operands[0], TensorType(hidden.shape))
    return evaluate(graph, hidden)[0]


def _runs(rows: int) -> Iterator[slice]:
    """The table as f32 would take gigabytes."""
    return (slice(start, start + _ROWS_AT_ONCE) for start in range(0, rows, _ROWS_AT_ONCE))


def _rows_of(blocks: Blocks, rows: slice, columns: int) -> Floats:
    return Blocks(blocks.codes[rows], blocks.scales[rows]).dequantize(columns)


def _directions(vectors: Floats) -> Floats:
    """Returns the second moments of vectors that are scaled to length 1."""
    units = vectors * reciprocal(np.linalg.norm(vectors, axis=1, keepdims=True))
    return np.asarray(units.T @ units / len(units), np.float32)


def _fit(exact: Blocks, columns: int, inputs: Floats) -> tuple[Floats, Blocks, Blocks]:
    """Returns the basis, the coarse matrix and the correction."""
    sample = _rows_of(exact, slice(0, None, -(-len(exact.codes) // _SAMPLED_ROWS)), columns)
    # What all rows share moves every logit alike.
    mean = sample.mean(0)
    basis = np.linalg.eigh(_directions(inputs) + _directions(sample - mean))[1][:, -BLOCK:].T
    # Both factors of the correction are rounded, so each takes half of the inputs' spread.
    sizes = np.maximum(np.square(inputs @ basis.T).mean(0) ** 0.25, 1e-3)
    coarse, correction = [], []
    for run in _runs(len(exact.codes)):
        rows = _rows_of(exact, run, columns) - mean
        coarse.append(round_to_2_bits(rows - rows @ basis.T @ basis))
        missing = (rows - coarse[-1].dequantize(columns)) @ basis.T
        correction.append(round_to_blocks(missing * sizes, "q8"))
    return np.ascontiguousarray(basis / sizes[:, None]), _joined(coarse), _joined(correction)


def round_to_2_bits(matrix: Floats) -> Blocks:
    values = split_blocks(matrix)
    squares = np.vecdot(values, values)
    steps = np.floor(values * reciprocal(np.sqrt(squares / BLOCK))[..., None])
    codes: Floats = 2 * np.clip(steps, -2, 1) + 1
    # The least-squares scale would shrink each row, and so the best logit most of all.
    scales = squares * reciprocal(np.vecdot(codes, values))
    return Blocks(codes.astype(np.int8), scales.astype(np.float16))


def _joined(parts: Sequence[Blocks]) -> Blocks:
    return Blocks(
        np.concatenate([x.codes for x in parts]), np.concatenate([x.scales for x in parts])
    )


def ranks(
    exact: Blocks, basis: Floats, coarse: Blocks, correction: Blocks, inputs: Floats
) -> NDArray[np.intp]:
    """For each input, counts the groups whose estimate is above that of the best row's group."""
    columns = inputs.shape[1]
    x = round_to_blocks(inputs, "q8").dequantize(columns)  # As the kernels round them.
    along = round_to_blocks(inputs @ basis.T, "q8").dequantize(BLOCK)
    best, estimates = [], []
    for run in _runs(len(exact.codes)):
        real = x @ _rows_of(exact, run, columns).T
        guess = x @ _rows_of(coarse, run, columns).T + along @ _rows_of(correction, run, BLOCK).T
        starts = np.arange(0, real.shape[1], GROUP)
        best.append(np.maximum.reduceat(real, starts, axis=1))
        estimates.append(np.maximum.reduceat(guess, starts, axis=1))
    estimate = np.concatenate(estimates, axis=1)
    winner = np.concatenate(best, axis=1).argmax(1)
    counts: NDArray[np.intp] = (estimate > np.take_along_axis(estimate, winner[:, None], 1)).sum(1)
    return counts
