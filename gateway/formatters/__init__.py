"""How a tool's result is shown: as strict JSON data (`plain`), and as JSON, Markdown, text or HTML."""

from gateway.formatters.formatter import (
    FormattedResult,
    MadeFile,
    OutputFormat,
    ResultMetadata,
    SignInLink,
    ToolResultFormatter,
)
from gateway.formatters.values import plain

__all__ = [
    "FormattedResult",
    "MadeFile",
    "OutputFormat",
    "ResultMetadata",
    "SignInLink",
    "ToolResultFormatter",
    "plain",
]
