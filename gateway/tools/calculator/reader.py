"""Reads a sum as people and small models type it."""

import math
import operator
import re
import unicodedata
from fractions import Fraction
from typing import NoReturn

from gateway.tools.calculator.arithmetic import CONSTANTS, FUNCTIONS, MAX_DIGITS, OF_SEVERAL, Number, bounded, power
from gateway.toolspec import ToolError

MAX_DEPTH = 50

_OPERATORS = {"*": operator.mul, "/": operator.truediv, "//": operator.floordiv, "%": operator.mod}
_SUPERSCRIPT = re.compile("⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_SPELLINGS = {
    r"^(what is|what's|calculate|compute|=)|[=?.\s]{1,5}$|\b(math|np|numpy)\.|[$€£¥`\"']": "",
    r"\*\*|\bto the power of\b": "^",
    r"[×·⋅∗]|\b(times|multiplied by|of)\b|(?<![a-z])(?<!\b0)x(?=\s*[\d(])": "*",
    r"÷|\bdivided by\b": "/",
    r"[−–]|\bminus\b": "-",
    r"\bplus\b": "+",
    r"\bmod(ulo)?\b": " % ",
    r"\bpercent\b": "%",
    r"\bsquared\b": "^2",
    r"(?<![a-z])deg(rees)?\b(?!\()": "°",
    r"\bsquare root \*|√": " sqrt ",
    r"π": " pi ",
    r"\(\s*\[([^\[\]]*)\]\s*\)": r"(\1)",
    r"[\[{]": "(",
    r"[\]}]": ")",
}
_PLAIN_NUMBER = r"0x[\da-f]+|0b[01]+|(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?"
_GROUPED_NUMBER = r"[1-9]\d{0,2}(,\d{3})+(?!\d)(\.\d*)?"
_GROUPED_OR_LISTED = r"(?<![\d.,])[1-9]\d{0,2}(,[1-9]\d\d)+(?!\d|,0)"


def evaluate(expression: str) -> Number:
    return _Reader(_normalise(expression)).read()


def _normalise(expression: str) -> str:
    text = unicodedata.normalize("NFKC", _SUPERSCRIPT.sub(r"^(\g<0>)", expression))
    text = " ".join(text.lower().split())
    for spelling, meaning in _SPELLINGS.items():
        text = re.sub(spelling, meaning, text)
    return text.strip()


class _Percent(Fraction):
    """Marks a bare percentage, so that 200 + 10% is 220, as on a desk calculator."""


class _Reader:
    """Recursive descent, working out each value as it is read. The methods go from the loosest binding down."""

    def __init__(self, text: str) -> None:
        self._rest = text
        self._depth = 0
        self._commas_separate = False

    def read(self) -> Number:
        value = self._sum()
        if self._rest.strip():
            self._refuse("an operator")
        return value

    def _sum(self) -> Number:
        value = self._product()
        while sign := self._take("[-+]"):
            term = self._product()
            are_both_shares = isinstance(value, _Percent) and isinstance(term, _Percent)
            if isinstance(term, _Percent) and not are_both_shares:
                term = value * term
            value = bounded(value + term if sign == "+" else value - term)
            if are_both_shares:
                value = _Percent(value)
        return value

    def _product(self) -> Number:
        value = self._signed()
        while (symbol := self._take(r"//|[*/%]|(?=[(a-z])")) is not None:  # none, as in 2pi, multiplies
            value = bounded(_OPERATORS[symbol or "*"](value, self._signed()))
        return value

    def _signed(self) -> Number:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ToolError(f"The expression is nested more than {MAX_DEPTH} levels deep. Work it out in parts.")
        if sign := self._take("[-+]"):
            value = -self._signed() if sign == "-" else self._signed()
        else:
            value = self._suffixed()
            if self._take(r"\^"):
                value = bounded(power(value, self._signed()))
        self._depth -= 1
        return value

    def _suffixed(self) -> Number:
        value = self._atom()
        if self._take("!"):
            return self._apply("factorial", [value])
        if self._take("°"):
            return math.radians(value)
        if self._take(r"%(?!\s*[-+]?[\w.(])|%(?=[-+][\d.]+%)"):  # with an operand after it, it is the remainder
            return _Percent(value / 100)
        return value

    def _atom(self) -> Number:
        if number := self._take(_PLAIN_NUMBER if self._commas_separate else f"{_GROUPED_NUMBER}|{_PLAIN_NUMBER}"):
            return _number(number)
        if self._take(r"\("):
            return self._bracketed(several=False)[0]
        name = self._take(r"log10(?!\d)|log2(?!\d)|atan2|[a-z_]+") or self._refuse("a number")
        if name in CONSTANTS:
            return CONSTANTS[name]
        if name not in FUNCTIONS:
            raise ToolError(f"Unknown name {name!r}. Use numbers, + - * / ^ % and: {', '.join(CONSTANTS | FUNCTIONS)}.")
        if self._take(r"\("):
            return self._apply(name, self._bracketed(several=name in OF_SEVERAL))
        return self._apply(name, [self._signed()])

    def _bracketed(self, several: bool) -> list[Number]:
        outer = self._commas_separate
        # max(100,200) has two numbers, and so has max(1,000, 2,000). max(100,200, 5) could have two or three.
        inside = self._rest.partition(")")[0]
        self._commas_separate = several and ", " not in inside
        if several and not self._commas_separate and re.search(_GROUPED_OR_LISTED, inside):
            raise ToolError("A comma here could part two numbers, or the thousands of one. Write 1200, not 1,200.")
        values = [self._sum()]
        while several and self._take(","):
            values.append(self._sum())
        if not self._take(r"\)"):
            self._refuse("a closing bracket")
        self._commas_separate = outer
        return values

    def _apply(self, name: str, values: list[Number]) -> Number:
        try:
            return bounded(FUNCTIONS[name](*values))
        except TypeError:
            raise ToolError(f"{name} does not take {len(values)} argument(s).") from None
        except ValueError as error:
            raise ToolError(f"{name} is not defined for that: {error}.") from None

    def _take(self, pattern: str) -> str | None:
        rest = self._rest.lstrip()
        if match := re.match(pattern, rest):
            self._rest = rest[match.end() :]
        return match and match[0]

    def _refuse(self, expected: str) -> NoReturn:
        rest = self._rest.strip()
        where = f"at {rest[:20]!r}" if rest else "at the end"
        raise ToolError(f"Expected {expected} {where}. Write one arithmetic expression, such as 2.5 * (3 + 4).")


def _number(text: str) -> Number:
    if text.startswith(("0x", "0b")):
        return bounded(int(text, 0))
    digits, _, exponent = text.replace(",", "").partition("e")
    if len(text) > MAX_DIGITS or abs(int(exponent or 0)) > MAX_DIGITS:
        raise OverflowError
    return bounded(Fraction(digits) * Fraction(10) ** int(exponent or 0))
