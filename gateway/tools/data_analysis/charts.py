"""A query's result as a PNG. Its first column is the categories or the x axis, and each of the others a series."""

import math
import os
import re
import textwrap
import warnings
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from duckdb import DuckDBPyRelation

from gateway.tools.data_analysis.answers import NUMBERS
from gateway.tools.data_analysis.request import Chart
from gateway.toolspec import ToolError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_ROWS = {"bar": 60, "pie": 12, "line": 20_000, "scatter": 20_000}
MOST_SERIES = 8

_COLOURS = ["#2f6db5", "#e08a2c", "#3a9a6e", "#c8483f", "#8565b5", "#8a6347", "#d672ad", "#6f7780"]
_MORE_COLOURS = ["#9dc0e8", "#f0c58f", "#9fd4bb", "#e8a8a3"]
_LABEL_CHARS = 40
_UPRIGHT_CHARS = 80  # of all the labels side by side, under upright bars
_MOST_TICKS = 30
_FALLBACK_FONTS = ("Noto Sans CJK", "WenQuanYi", "Droid Sans Fallback", "PingFang", "Noto Sans Thai", "Arial Unicode")

Series = dict[str, list[float]]


def draw(result: DuckDBPyRelation, chart: Chart, path: str) -> list[str]:
    """Returns notes for the model."""
    os.environ |= {"MPLCONFIGDIR": os.getcwd(), "OPENBLAS_NUM_THREADS": "1"}  # noqa: PTH109
    figure = figure_of(result, chart)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure.savefig(path, format="png")
    if any("missing from font" in str(each.message) for each in caught):
        return ["No installed font has some of the chart's characters, so they show as boxes."]
    return []


def figure_of(result: DuckDBPyRelation, chart: Chart) -> "Figure":
    x_name, xs, series = _read(result, chart)
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update(_style())
    figure = Figure(figsize=(9, 5.2), dpi=120, layout="constrained")
    axes = figure.subplots()
    category = chart.x_label or _heading(x_name)
    measure = chart.y_label or _heading(", ".join(series))
    if chart.type == "pie":
        _pie(axes, xs, series)
    elif chart.type == "bar":
        _bars(axes, xs, series, category, measure)
    else:
        _points(axes, xs, series, joined=chart.type == "line")
        axes.set(xlabel=_short(category, 80), ylabel=_short(measure, 60))
    if len(series) > 1:
        handles: Any = axes.containers if chart.type == "bar" else axes.lines
        figure.legend(
            handles, list(map(_short, series)), loc="outside lower center", ncols=min(len(series), 4), frameon=False
        )
    title = _short(chart.title or _heading(f"{', '.join(series)} by {x_name}"), 200)
    figure.suptitle(textwrap.fill(title, 75), fontweight="bold", fontsize=13)
    return figure


def _read(result: DuckDBPyRelation, chart: Chart) -> tuple[str, list[Any], Series]:
    x_name, *names = result.columns
    x_kind, *kinds = [kind.id for kind in result.types]
    if not kinds or not NUMBERS.issuperset(kinds):
        raise ToolError(
            "A chart needs the categories or the x values in the first column, and numbers in each of the others. "
            "For one series for each group, use PIVOT."
        )
    most = 1 if chart.type == "pie" else MOST_SERIES
    if len(names) > most:
        raise ToolError(f"A {chart.type} chart can show {most} series, and the query has {len(names)}.")
    x = "#1::VARCHAR"
    if chart.type in ("line", "scatter") and x_kind in NUMBERS:
        x = "#1::DOUBLE"
    elif chart.type in ("line", "scatter") and x_kind.startswith(("date", "timestamp")):
        x = "#1::TIMESTAMP"
    columns = [x, *(f"#{number}::DOUBLE" for number in range(2, len(names) + 2))]
    rows = result.limit(MOST_ROWS[chart.type] + 1).project(", ".join(columns)).fetchall()
    if len(rows) > MOST_ROWS[chart.type]:
        raise ToolError(f"A {chart.type} chart can show {MOST_ROWS[chart.type]:,} rows. Aggregate, or use LIMIT.")
    if x != "#1::VARCHAR":
        rows = sorted((row for row in rows if row[0] is not None), key=lambda row: row[0])
    if not rows:
        raise ToolError("The query gives no rows to draw.")
    xs, *values = map(list, zip(*rows, strict=True))
    series = {name: list(map(_finite, each)) for name, each in zip(names, values, strict=True)}
    if x == "#1::VARCHAR" and x_kind.startswith("timestamp"):
        xs = _without_midnight(xs)
    return x_name, ["(none)" if each is None else each for each in xs], series


def _without_midnight(times: list[Any]) -> list[Any]:
    """`date_trunc` gives a month as `2025-01-01 00:00:00`, and its label should be `2025-01`."""
    for ending in (r"-01-01 00:00:00", r"-01 00:00:00", r" 00:00:00"):
        pattern = re.compile(rf"{ending}(\+00)?$")
        if all(pattern.search(each) for each in times if each):
            return [each and pattern.sub("", each) for each in times]
    return times


def _style() -> Any:
    from matplotlib import font_manager

    installed = sorted(font_manager.get_font_names())
    return {
        "font.family": ["DejaVu Sans", *(name for name in installed if name.startswith(_FALLBACK_FONTS))],
        "text.parse_math": False,  # a pair of dollar signs would start a formula
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.axisbelow": True,
        "figure.constrained_layout.h_pad": 0.1,
        "figure.constrained_layout.w_pad": 0.1,
        "grid.color": "#e4e6ea",
        "date.converter": "concise",
    }


def _bars(axes: Any, xs: list[str], series: Series, category: str, measure: str) -> None:
    """Many or long labels would collide under upright bars, so those bars lie down, and the chart grows."""
    labels = list(map(_short, xs))
    shows_values = len(series) == 1 or len(series) * len(xs) <= 12
    figures = [_figures(values) if shows_values else [""] * len(xs) for values in series.values()]
    figure_chars = max(len(text) for each in figures for text in each)
    group_chars = max(max(map(len, labels)) + 2, len(series) * (figure_chars + 1))
    upright = len(xs) * group_chars <= _UPRIGHT_CHARS
    along, across = (axes.xaxis, axes.yaxis) if upright else (axes.yaxis, axes.xaxis)
    width = 0.8 / len(series)
    for number, values in enumerate(series.values()):
        places = [index - 0.4 + width * (number + 0.5) for index in range(len(xs))]
        bars = (axes.bar if upright else axes.barh)(places, values, width, color=_COLOURS[number])
        axes.bar_label(bars, figures[number], padding=3, fontsize=8.5)
    along.set_ticks(range(len(xs)), labels)
    along.set_label_text(_short(category, 60))
    across.set_label_text(_short(measure, 60))
    across.set_major_formatter(lambda value, _: _figure(value))
    across.grid(True)
    if upright:
        axes.margins(y=0.08)
        return
    axes.margins(x=0.05 + 0.022 * figure_chars)  # room for the figure at the end of the longest bar
    _space_ticks(axes, room_chars=_UPRIGHT_CHARS - max(map(len, labels)))
    axes.set_ylim(len(xs) - 0.4, -0.6)
    axes.figure.set_figheight(min(max(1.5 + len(xs) * (0.17 + 0.08 * len(series)), 3.5), 16))


def _space_ticks(axes: Any, room_chars: int) -> None:
    """matplotlib counts on short numbers along the x axis, and lets long ones run into each other."""
    longest = max(len(_figure(tick)) for tick in axes.get_xticks())
    axes.locator_params(axis="x", nbins=min(max(room_chars // (longest + 2), 2), 9))


def _points(axes: Any, xs: list[Any], series: Series, joined: bool) -> None:
    are_labels = isinstance(xs[0], str)
    for colour, values in zip(_COLOURS, series.values(), strict=False):
        marker = "o" if not joined or len(xs) <= 60 else ""
        axes.plot(range(len(xs)) if are_labels else xs, values, marker + "-" * joined, color=colour, markersize=4)
    if are_labels:
        step = math.ceil(len(xs) / _MOST_TICKS)
        labels = [_short(each, 24) for each in xs[::step]]
        slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        fit = len(labels) * (max(map(len, labels)) + 2) <= _UPRIGHT_CHARS
        axes.set_xticks(range(0, len(xs), step), labels, **({} if fit else slanted))
    elif not isinstance(xs[0], datetime):
        axes.ticklabel_format(axis="x", useOffset=False, style="plain")
        axes.locator_params(axis="x", integer=all(each.is_integer() for each in xs))
        _space_ticks(axes, _UPRIGHT_CHARS)
    axes.yaxis.set_major_formatter(lambda value, _: _figure(value))
    axes.grid(True)


def _pie(axes: Any, xs: list[str], series: Series) -> None:
    [values] = ([0 if math.isnan(value) else value for value in each] for each in series.values())
    if min(values) < 0 or not sum(values):
        raise ToolError("A pie needs values that are not negative, and not all zero. Use a bar chart.")
    wedges = axes.pie(values, colors=_COLOURS + _MORE_COLOURS, startangle=90, counterclock=False)[0]
    labels = [f"{_short(x)}: {_figure(value)} ({value / sum(values):.1%})" for x, value in zip(xs, values, strict=True)]
    axes.figure.legend(wedges, labels, loc="outside right center", frameon=False)


def _finite(value: float | None) -> float:
    return value if value is not None and math.isfinite(value) else math.nan


def _figure(value: float) -> str:
    if math.isnan(value):
        return ""
    if value and not 1e-7 <= abs(value) < 1e13:
        return f"{value:.3g}"
    if value and abs(value) < 0.01:
        return f"{Decimal(f'{value:.3g}'):f}"
    return f"{value:,.{2 if abs(value) >= 1 else 4}f}".rstrip("0").rstrip(".")


def _figures(values: list[float]) -> list[str]:
    """Beside thousands, decimals are only clutter."""
    if all(abs(value) >= 1000 for value in values if value and not math.isnan(value)):
        values = [round(value, 0) for value in values]
    return list(map(_figure, values))


def _heading(name: str) -> str:
    """A column's name, such as `net_sales`, as `Net sales`."""
    words = name.replace("_", " ").strip()
    return words[:1].upper() + words[1:]


def _short(text: str, most: int = _LABEL_CHARS) -> str:
    """The middle is cut, since long names often differ only at their ends."""
    text = " ".join(text.split())
    end = most // 3
    return text if len(text) <= most else f"{text[: most - end - 1]}…{text[-end:]}"
