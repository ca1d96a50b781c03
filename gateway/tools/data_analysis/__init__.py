"""`data_analysis`: reads a table as people save it, then profiles or queries it with DuckDB in a process of its own."""

from gateway.tools.data_analysis.settings import DataAnalysisSettings

__all__ = ["DataAnalysisSettings"]
