import itertools
import json
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from fractions import Fraction
from pathlib import Path
from uuid import UUID

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway import ToolError
from gateway.formatters import plain
from tests.support import needs


@dataclass
class Order:
    placed: date


class Parcel(msgspec.Struct):
    weight: Decimal
    note: str | msgspec.UnsetType = msgspec.UNSET


class Login(pydantic.BaseModel):
    user: str
    password: pydantic.SecretStr


FORMS = [
    (float("nan"), "NaN"),
    (float("-inf"), "-Infinity"),
    (Decimal("12345678901234567890.10"), "12345678901234567890.10"),
    (Decimal("1E-7"), "0.0000001"),
    (Decimal("1E+999999"), "1E+999999"),
    (Fraction(1, 3), "1/3"),
    (2**100, 2**100),
    (date(2026, 1, 2), "2026-01-02"),
    (datetime(2026, 1, 2, 3, 4, tzinfo=UTC), "2026-01-02T03:04:00+00:00"),
    (time(3, 4), "03:04:00"),
    (timedelta(days=1, seconds=90), "P1DT90S"),
    (b"\xff\x00", "base64:/wA="),
    ({10, 9}, [9, 10]),
    ({1, "a"}, ["a", 1]),
    (deque([(1, 2)]), [[1, 2]]),
    (range(2), [0, 1]),
    (OrderedDict(a=1), {"a": 1}),
    (Enum("Colour", {"RED": "red"}).RED, "red"),
    (IntEnum("Level", "LOW").LOW, 1),
    (Path("a/b"), "a/b"),
    (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    (namedtuple("Point", "x y")(1, 2), {"x": 1, "y": 2}),
    (Order(date(2026, 1, 2)), {"placed": "2026-01-02"}),
    (Parcel(Decimal("1.50")), {"weight": "1.50"}),
    (Login(user="a", password="secret"), {"user": "a", "password": "**********"}),
    ({None: 1, (1, 2): 2, date(2026, 1, 2): 3}, {"null": 1, "[1,2]": 2, "2026-01-02": 3}),
    ({"1": "text", 1: "number"}, {"1": "text", "1_": "number"}),
    ("\ufeff北京\ud800😀", "\ufeff北京\ufffd😀"),
]


@pytest.mark.parametrize(("value", "form"), FORMS, ids=[type(value).__name__ for value, _ in FORMS])
def test_each_kind_of_value_has_a_defined_form(value, form):
    assert repr(plain(value)) == repr(form)


def test_a_huge_integer_keeps_every_digit():
    assert plain(10**5000) == "1" + "0" * 5000


def test_numpy_values_become_builtins():
    needs.module("numpy")
    import numpy as np

    values = [
        np.int64(1),
        np.bool_(True),
        np.float64("nan"),
        np.eye(2),
        np.datetime64("2026-01-02", "ns"),
        np.str_("a"),
    ]

    assert repr(plain(values)) == repr([1, True, "NaN", [[1.0, 0.0], [0.0, 1.0]], "2026-01-02T00:00:00.000000000", "a"])


def test_data_with_no_end_is_refused():
    cycle = {}
    cycle["left"] = cycle["right"] = [cycle]

    with pytest.raises(ToolError, match="contains itself"):
        plain(cycle)
    with pytest.raises(ToolError, match="more than 1,000,000 items"):
        plain(itertools.count())
    with pytest.raises(ToolError, match="more than 100,000 digits"):
        plain(1 << 10_000_000)


def test_a_value_that_appears_twice_is_no_cycle():
    shared = [1]

    assert plain([shared, shared]) == [[1], [1]]


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.decimals(allow_nan=False),
    st.datetimes(),
    st.binary(),
    st.text(st.characters(categories=["L", "Cs", "Cc"])),
)


@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(scalars, inner), max_leaves=10))
def test_any_value_becomes_strict_json_and_then_stays_as_it_is(value):
    data = plain(value)

    assert json.loads(json.dumps(data, allow_nan=False, ensure_ascii=False).encode()) == data == plain(data)
