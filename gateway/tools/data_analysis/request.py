"""What the gateway asks of the worker."""

from typing import Literal

import msgspec

from gateway.tools.data_analysis.settings import DataAnalysisSettings

CHART_FILE = "chart.out"
TABLE_FILE = "table.out"
KEPT_FILE = "kept.out"
"""What the worker leaves in the scratch folder."""


class Chart(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    type: Literal["bar", "line", "scatter", "pie"] = "bar"
    title: str | None = None
    x_label: str | None = None
    y_label: str | None = None


class Arguments(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    path: str
    sql: str | None = None
    chart: Chart | None = None
    save_as: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["DMY", "MDY", "YMD"] | None = None
    encoding: str = "utf-8"

    @property
    def has_query(self) -> bool:
        return bool(self.sql and self.sql.strip())

    @property
    def makes_files(self) -> bool:
        return bool(self.chart or self.save_as)

    def only_for_reading(self) -> "Arguments":
        return msgspec.structs.replace(self, sql=None, chart=None, save_as=None)


class AnalysisRequest(msgspec.Struct, kw_only=True, frozen=True):
    arguments: Arguments
    settings: DataAnalysisSettings
    descriptor: int
    """The file, already open."""
    scratch: str
    max_chars: int
    quota_bytes: int
    is_kept: bool
    """`descriptor` is the `KEPT_FILE` of an earlier call, and not the file itself."""
