"""Formulas that CPU and GPU kernels share. They take scalars or vectors."""

from collections.abc import Callable, Sequence

from .values import I32, Value, const, fma, maximum, select


def magnitude_bits(value: Value) -> Value:
    """Integers that sort as the magnitudes do, with NaN above all, so that a maximum keeps it."""
    return value.bitcast(I32) & 0x7FFFFFFF


def inverse_step(largest: Value, limit: int) -> Value:
    """The factor that takes magnitudes up to `largest` to at most `limit`."""
    return limit / maximum(largest, 1e-30)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Highest power first."""
    total = const(coefficients[0], x.type)
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def soft_cap(x: Value, cap: float, exp: Callable[[Value], Value]) -> Value:
    """Returns cap * tanh(x / cap), given the target's exponential, whose argument stays small."""
    fading = exp(abs(x) * (-2 / cap))
    size = (1.0 - fading) * cap / (fading + 1.0)
    return select(x < 0.0, -size, size)


def activate(name: str | None, x: Value, exp: Callable[[Value], Value]) -> Value:
    """A projection's activation, given the target's exponential."""
    if name == "silu":
        return x / (exp(-x) + 1.0)
    if name == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the logistic function of 2u.
        return x / (exp(x * fma(x * x, -0.0713548163, -1.5957691216)) + 1.0)
    return _gelu(x, exp) if name == "gelu" else x


def _gelu(x: Value, exp: Callable[[Value], Value]) -> Value:
    # The normal distribution's tail, by Abramowitz and Stegun 26.2.17: error below 7.5e-8.
    t = 1.0 / fma(abs(x), 0.2316419, 1.0)
    series = polynomial(t, (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530))
    density = exp(x * x * -0.5) * (t * 0.3989422804)
    return x * select(x < 0.0, series * density, fma(-series, density, 1.0))
