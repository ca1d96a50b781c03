"""Numbers as people write them: 1,234.5, 1.234,5, 1 234,5, (12), 12-, $12, 12 %, 12 kg."""

import re

from gateway.tools.data_analysis.table import Column, ColumnReading, Readings, literal, matches

# Neither 007 nor +4915112345678 nor a run of more than 18 digits is a quantity, so those stay text.
_INTEGER = r"-?(0|[1-9]\d{0,17})"
_PLAIN = rf"({_INTEGER}(\.\d*)?|-?\.\d+|\+(0|[1-9]\d{{0,5}})(\.\d+)?)([eE][-+]?\d{{1,3}})?|(?i:[-+]?inf(inity)?)"
_EITHER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_ADDRESS = r"(1?\d?\d|2[0-5]\d)(\.(1?\d?\d|2[0-5]\d)){3}"
_CURRENCY = r"(?:US\$|R\$|[$€£¥￥₹₩₽])"
_SHAPE = re.compile(
    rf"[-+−(]? ?(?:({_CURRENCY}) ?)?[-−(]?[\d.,][\d.,'’\s]*?\)?-?(?: ?({_CURRENCY}|%)|\s([^\d\s]{{1,8}}))?\)?"
)
_NOUGHT = rf"{_CURRENCY} *-|- *{_CURRENCY}"  # a zero in a spreadsheet's accounting format
_PHONE = r"[1-9]\d\d( ?\d{3}){2,3}"
_PHONE_NAME = re.compile(r"(?i)phone|tel[eé]f|mobil|m[oó]vil|电话|手机|(?<![a-z])(t[eé]l|fax|cell|contact)(?![a-z])")
_ODD = "０１２３４５６７８９．，－−\u00a0\u202f\u2009’"
_USUAL = "0123456789.,--   '"


def readings(column: Column, example: str) -> Readings | None:
    """How a column can be read with each decimal mark. None where its first value is no number."""
    if not re.fullmatch(_PLAIN, example) and not _shape(example):
        return None
    if column.is_all(_ADDRESS, example):
        return None  # 192.168.100.200 is not 192 billion
    if not column.first_unlike(_INTEGER):
        return Readings(dict.fromkeys(".,", ColumnReading(f"CAST({column.value} AS BIGINT)")))
    may_be_phones = column.is_all(_PHONE, example)
    if may_be_phones and _PHONE_NAME.search(column.name):
        return Readings(dict.fromkeys(".,", ColumnReading(column.value)))
    odd = column.first_unlike(_PLAIN)
    if not odd and column.first(rf"contains({column.value}, '.') AND NOT {matches(column.value, _EITHER)}"):
        return Readings({".": ColumnReading(f"CAST({column.value} AS DOUBLE)")})

    text, unit = _without_unit(column, odd.text if odd else example)
    note = None
    if may_be_phones and odd:
        note = f"{column.cite(odd)}, read as a number. If it is a phone number or a code, it has lost its spaces."
    elif unit == "%":
        note = f"Column {column.name!r} is read as a spreadsheet holds it: 12% is 0.12."
    elif unit:
        note = f"Column {column.name!r} is read as numbers, without its {unit!r}."
    options = {}
    misfits = []
    for mark in ".,":
        if misfit := column.first(f"NOT {matches(text, _pattern(mark))}"):
            misfits.append(misfit)
        else:
            options[mark] = ColumnReading(_expression(column, text, mark, is_percent=unit == "%"), note)
    doubt = column.first(f"regexp_matches({text}, '[.,]')") if len(options) == 2 else None
    return Readings(options, doubt, max(misfits, default=None))


def _shape(cell: str) -> re.Match[str] | None:
    text = cell.translate(str.maketrans(_ODD, _USUAL))
    if re.fullmatch(_NOUGHT, text):
        text = text.replace("-", "0").replace(" ", "")
    return _SHAPE.fullmatch(text)


def _without_unit(column: Column, example: str) -> tuple[str, str | None]:
    """SQL for the text in ASCII, less the one unit or currency that its values have."""
    text = column.value
    if column.first(f"strlen({text}) > length({text})"):
        text = f"translate({text}, {literal(_ODD)}, {literal(_USUAL)})"
    shape = _shape(example)
    unit = shape and (shape[1] or shape[2] or shape[3])
    # 12% beside 0.5, or 12 kg beside 500, would be two scales.
    if not unit or (not re.fullmatch(_CURRENCY, unit) and column.first(f"NOT contains({text}, {literal(unit)})")):
        return text, None
    if column.first(matches(text, _NOUGHT)):
        text = f"(CASE WHEN {matches(text, _NOUGHT)} THEN '0' ELSE {text} END)"
    return f"regexp_replace({text}, {literal(f' ?{re.escape(unit)} ?')}, '')", unit


def _pattern(mark: str) -> str:
    if mark == ".":
        group = "[, ']"
        lakhs = r"|[1-9]\d?(,\d\d){1,5},\d{3}"  # India's 12,34,567
    else:
        group = "[. ']"
        lakhs = ""
    whole = rf"(0|[1-9]\d{{0,17}}|[1-9]\d{{0,2}}({group}\d{{3}}){{1,5}}{lakhs})"
    size = rf"({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d{{1,3}})?"
    return rf"-?{size}|{size}-|\({size}\)|\+(0|[1-9]\d{{0,5}})([{mark}]\d+)?"


def _expression(column: Column, text: str, mark: str, *, is_percent: bool) -> str:
    digits = text
    for character in " '()" + ("," if mark == "." else "."):
        digits = f"replace({digits}, {literal(character)}, '')"
    fractional = column.first(f"regexp_matches({text}, '[{mark}eE]')")
    plain = f"replace(rtrim({digits}, '-'), ',', '.')"
    size = f"CAST({plain} AS {'DOUBLE' if fractional else 'BIGINT'})"
    if is_percent:  # 12.3 / 100 is not quite 0.123
        size = f"coalesce(TRY_CAST({plain} || 'e-2' AS DOUBLE), {size} / 100)"
    return f"{size} * CASE WHEN suffix({text}, '-') OR suffix({text}, ')') THEN -1 ELSE 1 END"
