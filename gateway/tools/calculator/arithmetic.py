"""The calculator's numbers and functions. Each refuses a result that is too large before working it out."""

import decimal
import math
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

from gateway.toolspec import ToolError

MAX_DIGITS = 4000

Number = Fraction | float


def exact(value: Number) -> Fraction:
    """Without the noise in a float's last digits, so that floor(log(1000, 10)) is 3."""
    return Fraction(f"{value:.15g}") if isinstance(value, float) else value


def _digits(value: Fraction) -> float:
    return math.log10(max(abs(value.numerator), value.denominator))


def bounded(value: Number | int) -> Number:
    """A fraction with too many digits goes on as a float, if one can hold it."""
    if isinstance(value, float):
        if not math.isfinite(value):
            raise OverflowError
        return value
    ratio = Fraction(value)
    if _digits(ratio) <= MAX_DIGITS:
        return ratio
    if not float(ratio):
        raise OverflowError
    return float(ratio)


def power(base: Number, exponent: Number) -> Number:
    rational = isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1
    if not base or (rational and Fraction(_digits(Fraction(base))) * abs(Fraction(exponent)) <= MAX_DIGITS):
        return base**exponent
    if base < 0:
        ratio = exact(exponent)
        if ratio.denominator % 2 == 0:
            raise ToolError("An even root of a negative number is not a real number.")
        return power(-base, exponent) * (-1 if ratio.numerator % 2 else 1)
    context = decimal.Context(prec=40, Emax=308, Emin=-308, traps=[decimal.Overflow, decimal.Underflow])
    wide = decimal.Context(prec=40)
    return float(context.power(wide.divide(*base.as_integer_ratio()), wide.divide(*exponent.as_integer_ratio())))


def _sqrt(value: Number) -> Number:
    root = Fraction(*map(math.isqrt, abs(Fraction(value)).as_integer_ratio()))
    return root if isinstance(value, Fraction) and root * root == value else power(value, Fraction(1, 2))


def _round(value: Number, places: Number = 0) -> Number:
    """Halves go away from zero, as at school."""
    scale = exact(power(Fraction(10), Fraction(_whole(places))))
    return math.floor(abs(exact(value)) * scale + Fraction(1, 2)) / scale * (-1 if value < 0 else 1)


def _whole(value: Number) -> int:
    ratio = exact(value)
    if ratio.denominator != 1:
        raise ValueError("it takes whole numbers")
    return ratio.numerator


def _perm(n: Number, k: Number | None = None) -> int:
    total = _whole(n)
    chosen = _whole(n if k is None else k)
    if 1 < chosen <= total and chosen * math.log10(total) > 2 * MAX_DIGITS:
        raise OverflowError
    return math.perm(total, chosen)


def _comb(n: Number, k: Number) -> int:
    total = _whole(n)
    chosen = min(_whole(k), _whole(n - k))
    if chosen > 0 and chosen * (math.log10(total) - math.log10(chosen)) > MAX_DIGITS:
        raise OverflowError
    return math.comb(total, _whole(k))


def _sum(*values: Number) -> Number:
    return reduce(lambda a, b: bounded(a + b), values)


def _lcm(*values: Number) -> Number:
    return reduce(lambda a, b: bounded(math.lcm(_whole(a), _whole(b))), values)


def _log(value: Number, base: Number = math.e) -> float:
    # `math.log` takes an integer of any size, but a fraction only within a float's range.
    return math.log(value.numerator if isinstance(value, Fraction) and value.denominator == 1 else value, base)


def _circular(function: Callable[[Number], float]) -> Callable[[Number], float]:
    """pi is not exact, which must not keep sin(pi) from being 0."""
    return lambda angle: 0.0 if abs(function(angle)) < 1e-15 * min(math.fabs(angle), 1000) else function(angle)


_sin = _circular(math.sin)
_cos = _circular(math.cos)
CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau}
_OF_ONE: dict[str, Callable[[Any], Any]] = {
    "abs": abs,
    "sqrt": _sqrt,
    "cbrt": lambda x: power(x, Fraction(1, 3)),
    "floor": lambda x: math.floor(exact(x)),
    "ceil": lambda x: math.ceil(exact(x)),
    "trunc": lambda x: math.trunc(exact(x)),
    "factorial": _perm,
    "ln": _log,
    "log2": lambda x: _log(x, 2),
    "log10": lambda x: _log(x, 10),
    "sin": _sin,
    "cos": _cos,
    "tan": lambda x: _sin(x) / _cos(x),
    **{name: getattr(math, name) for name in ("asin", "acos", "atan", "sinh", "cosh", "tanh")},
    "exp": math.exp,
    "degrees": math.degrees,
    "radians": math.radians,
}
OF_SEVERAL: dict[str, Callable[..., Any]] = {
    "round": _round,
    "pow": power,
    "log": _log,
    "comb": _comb,
    "perm": _perm,
    "atan2": math.atan2,
    "hypot": math.hypot,
    "min": lambda *values: min(values),
    "max": lambda *values: max(values),
    "sum": _sum,
    "mean": lambda *values: _sum(*values) / len(values),
    "gcd": lambda *values: math.gcd(*map(_whole, values)),
    "lcm": _lcm,
}
FUNCTIONS: dict[str, Callable[..., Any]] = _OF_ONE | OF_SEVERAL
