"""What the gateway asks of the worker."""

from typing import Literal

import msgspec

from gateway.tools.data_analysis.settings import DataAnalysisSettings


class Arguments(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    path: str
    sql: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["DMY", "MDY", "YMD"] | None = None
    encoding: str = "utf-8"


class Request(msgspec.Struct, frozen=True):
    arguments: Arguments
    settings: DataAnalysisSettings
    descriptor: int
    """The file, already open."""
    scratch: str
    max_chars: int
