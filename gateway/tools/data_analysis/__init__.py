"""`data_analysis`: reads a table as people save it, then profiles or queries it with DuckDB.

`tool` runs in the gateway, and starts `worker` as a process for each call. There `sources` reads the file, as
`records` or as a `grid` in which `layout` finds the table. `columns` gives each column a type with `numbers` and
`dates`, and `answers` makes the result. `charts` draws it, and `exports` saves it. A large table is `kept` for
the next call.
"""

from gateway.tools.data_analysis.settings import DataAnalysisSettings
from gateway.tools.data_analysis.tool import DataAnalysis

__all__ = ["DataAnalysis", "DataAnalysisSettings"]
