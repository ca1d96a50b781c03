"""How a tool's result is shown: as strict JSON data (`plain`), and as JSON, Markdown, text or HTML."""

from gateway.formatters.formatter import FormattedResult, OutputFormat, ResultMetadata, ToolResultFormatter
from gateway.formatters.values import plain

__all__ = ["FormattedResult", "OutputFormat", "ResultMetadata", "ToolResultFormatter", "plain"]
