"""Vector helpers and the few functions that kernels need. None calls a C library."""

import operator
from collections.abc import Callable, Iterator, Sequence

from ..builder import Buffer, loop
from ..maths import polynomial
from ..values import F32, I32, Index, Value, const, fma, minimum, select

CACHE_LINE = 64

# Adding this leaves a float's nearest integer in the low bits of its mantissa.
ROUNDER = 1.5 * 2**23


def split(value: Value, lanes: int) -> list[Value]:
    starts = range(0, value.type.lanes, lanes)
    return [value.shuffle(range(start, start + lanes)) for start in starts]


def join(parts: Sequence[Value]) -> Value:
    """Concatenate a power of two of equal vectors."""
    if len(parts) == 1:
        return parts[0]
    first, second = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * first.type.lanes), second)


def reduce(value: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Fold a vector by halves, which rounds the same way on every instruction set."""
    while value.type.lanes > 1:
        value = combine(*split(value, value.type.lanes // 2))
    return value[0]


def spans(size: int, lanes: int) -> Iterator[tuple[Index, int]]:
    """Cover `size` elements by (offset, count): a loop over whole vectors, then the rest."""
    whole = size - size % lanes
    if whole:
        for offset in loop(0, whole, lanes):
            yield offset, lanes
    if whole < size:
        yield whole, size - whole


def resize(value: Value, lanes: int, fill: float = 0) -> Value:
    """Drop the last lanes, or add some."""
    count = value.type.lanes
    if count == lanes:
        return value
    return value.shuffle([min(lane, count) for lane in range(lanes)], const(fill, value.type))


def load_padded(buffer: Buffer, offset: Index, count: int, lanes: int) -> Value:
    return resize(buffer.load(offset, count), lanes)


def round_to_int(value: Value) -> Value:
    """To the nearest i32, for magnitudes below 2^22."""
    return (value + ROUNDER).bitcast(I32) - const(ROUNDER, F32).bitcast(I32)


def exp(x: Value) -> Value:
    """Within 3e-7 of e^x up to x = 88, where it levels off; 0 below -87; NaN stays NaN."""
    capped = minimum(88.0, x)
    rounded = fma(capped, 1.44269504, ROUNDER)
    power = rounded - ROUNDER
    rest = fma(power, 2.12194440e-4, fma(power, -0.693359375, capped))  # ln 2, in two parts
    series = polynomial(rest, (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1))
    two_to_power = ((rounded.bitcast(I32) + 127) << 23).bitcast(F32)
    return select(x < -87.0, 0.0, series * two_to_power)
