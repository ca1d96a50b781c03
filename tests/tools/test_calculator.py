import math
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway import ToolContext, ToolError
from gateway.tools.calculator import calculator

pytestmark = pytest.mark.anyio

EXACT = {
    "6*7": 42,
    "0.1+0.2": 0.3,
    "1.1 * 1.1": 1.21,
    "1/3*3": 1,
    "1/3": 1 / 3,
    "2**100 + 1": 2**100 + 1,
    "12345678901234567890.1 + 0.01": "12345678901234567890.11",
    "10**400 / 3": "3.333333333333333e+399",
    "1e3 - 2.5e-1": 999.75,
    "2 + 3 * 4": 14,
    "-2**2": -4,
    "2^3^2": 512,
    "2^-1": 0.5,
    "8 / 4 / 2 - 1 - 1": -1,
    "-7 // 2": -4,
    "10 % 3": 1,
    "10 % -3": -2,
    "0^0": 1,
    "(-1)^(10^30 + 1)": -1,
    "1000!": math.factorial(1000),
}
FUNCTIONS = {
    "sqrt(10^40 + 2*10^20 + 1)": 10**20 + 1,
    "sqrt(2)": math.sqrt(2),
    "sqrt(2)^2": 2,
    "(-8)^(1/3)": -2,
    "sin(pi) + cos(pi/2)": 0,
    "sin(1e-20)": 1e-20,
    "sin(30°) + tan(45 deg)": 1.5,
    "degrees(atan2(1, 1))": 45,
    "ln(e) + log(8, 2) + log10(10^500)": 504,
    "floor(log(1000, 10))": 3,
    "round(2.5) + round(2.675, 2)": 5.68,
    "round(-1250, -2)": -1300,
    "round(1000 * (1 + 0.05/365)^(365*30), 2)": 4481.23,
    "comb(52, 5) + perm(5, 2) + comb(2, 3)": 2598980,
    "gcd(12, 18) * lcm(4, 6)": 72,
    "mean([1, 2, 6]) + abs(-1)": 4,
}
AS_TYPED = {
    "1,234 * 5,678": 7006652,
    "What is 1234 x 5678?": 7006652,
    "（３＋４）×２ ÷ 7 − 1 =": 1,
    "$1,000.50 plus $2": 1002.5,
    "max(100,200,300)": 300,
    "max(1,000, 2,000)": 2000,
    "sqrt(10,000)": 100,
    "15% of 80": 12,
    "200 + 10%": 220,
    "50% - 10%-5%": 0.35,
    "17 mod 5": 2,
    "2(3 + 4)(2)": 28,
    "2π / Math.PI": 2,
    "3² + 10⁻¹": 9.1,
    "√16 + square root of 9": 7,
    "007 + 1_000 + 0xff + .5": 1262.5,
    "10x10": 100,
    "[1 + 2]\n* 3": 9,
}
REFUSED = {
    "1/0": "Division by zero",
    "0^-1": "Division by zero",
    "tan(pi/2)": "Division by zero",
    "sqrt(-1)": "not a real number",
    "ln(0)": "ln is not defined",
    "2.5!": "whole numbers",
    "pow(2)": "pow does not take 1",
    "": "Expected a number at the end",
    "2 +* 3": r"Expected a number at '\* 3'",
    "(1 + 2": "closing bracket",
    "2 3": "Expected an operator at '3'",
    "1,5 + 1": "Expected an operator at ',5",
    "2x + 1": "Unknown name 'x'",
    "1 + 1 = 3": "Expected an operator",
    "__import__('os').getcwd()": "Unknown name '__import__'",
    "9**9**9": "too large",
    "0.5**9**9": "too small",
    "1e999999999": "too large",
    "factorial(10^9)": "too large",
    "comb(10^9, 10^8)": "too large",
    "round(1, 10^9)": "too large",
    "lcm(9^4000, 9^4000 + 1, 9^4000 + 2)": "too large",
    "exp(1000)": "too large",
    "10^3000 * 10^3000": "too large",
    "9" * 4500: "too large",
    "(" * 1000: "nested more than",
    "-" * 1000 + "1": "nested more than",
    "1+" * 3000 + "1": "longer than 5,000",
}


async def calculate(expression):
    return (await calculator.run({"expression": expression}, ToolContext())).data


@pytest.mark.parametrize("expression", EXACT | FUNCTIONS | AS_TYPED)
async def test_the_answer_is_right_and_in_its_plainest_form(expression):
    assert repr(await calculate(expression)) == repr((EXACT | FUNCTIONS | AS_TYPED)[expression])


@pytest.mark.parametrize("expression", REFUSED, ids=lambda expression: expression[:20])
async def test_what_cannot_be_worked_out_is_refused_with_the_cause(expression):
    with pytest.raises(ToolError, match=REFUSED[expression]):
        await calculate(expression)


decimals = st.decimals(-(10**20), 10**20, places=8)


@given(decimals, decimals, decimals)
async def test_no_digit_of_a_decimal_is_lost(a, b, c):
    assert Fraction(str(await calculate(f"{a} * {b} - {c}"))) == Fraction(a) * Fraction(b) - Fraction(c)


PIECES = [*"0129.,+-*/^%!()e°½²", "1e308", "10^3999", "pi", "sqrt", "round(", "comb(", "log(", "tan", "lcm(", " "]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
async def test_any_text_gets_an_answer_or_a_refusal(expression):
    try:
        answer = await calculate(expression)
    except ToolError:
        return
    assert Decimal(answer).is_finite()


def test_results_are_cached():
    assert calculator.cache


def test_a_comma_that_could_mean_two_things_is_refused():
    with pytest.raises(ToolError, match="thousands"):
        calculator("sum(100,200, 5)")
