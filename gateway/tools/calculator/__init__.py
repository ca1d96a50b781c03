"""The `calculator` tool. It computes with fractions, and with floats only where the answer is irrational or vast."""

import decimal
import math

from gateway.tools.calculator.arithmetic import MAX_DIGITS, Number
from gateway.tools.calculator.reader import evaluate
from gateway.toolspec import ToolError, tool

MAX_CHARS = 5000
EXACT_DECIMAL_DIGITS = 100


@tool(cache=True)
def calculator(expression: str) -> int | float | str:
    """Calculate a math expression.

    Args:
        expression: Such as 2 * (3 + 4)
    """
    if len(expression) > MAX_CHARS:
        raise ToolError(f"The expression is longer than {MAX_CHARS:,} characters. Work it out in parts.")
    try:
        return _answer(evaluate(expression))
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except (OverflowError, decimal.Overflow, decimal.Underflow):
        raise ToolError(
            f"A number is too large or too small. The limit is {MAX_DIGITS:,} digits, or 1e308 where it is not exact."
        ) from None


def _answer(value: Number) -> int | float | str:
    """A JSON number where one holds the answer, else a string of its digits."""
    if isinstance(value, float):
        short = float(f"{value:.12g}")
        if math.isclose(value, short, rel_tol=1e-15):  # so that sqrt(2)^2 is 2
            value = short
        return int(value) if value.is_integer() and abs(value) < 1e15 else value
    if value.denominator == 1:
        return value.numerator
    context = decimal.Context(prec=EXACT_DECIMAL_DIGITS)
    digits = context.divide(value.numerator, value.denominator)
    if not context.flags[decimal.Inexact]:
        return float(digits) if decimal.Decimal(repr(float(digits))) == digits else format(digits, "f")
    return float(value) if abs(digits.adjusted()) < 300 else f"{digits:.15e}"
