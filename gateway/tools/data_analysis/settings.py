"""The options of `data_analysis`."""

from typing import Annotated

import msgspec


class DataAnalysisSettings(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    memory_mb: Annotated[int, msgspec.Meta(ge=128)] = 1024
    """MiB of memory for one call."""
    threads: Annotated[int, msgspec.Meta(ge=1)] = 2
    """Threads of one call."""
    max_rows: Annotated[int, msgspec.Meta(ge=1)] = 1000
    """Rows that a query returns at most. The result says when there are more."""
    kept_mb: Annotated[int, msgspec.Meta(ge=0)] = 512
    """MiB of temporary files in which one worker keeps the large tables that it has read. 0: each call reads anew."""
    max_concurrent: Annotated[int, msgspec.Meta(ge=1)] = 4
    """Calls that run at once in one worker. Others wait, within their time limit."""
