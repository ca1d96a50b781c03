"""`ToolResultFormatter`, and what it returns."""

import time
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import msgspec

from gateway.common.lazy import lazy
from gateway.core.encoding import json_text
from gateway.errors import BadRequestError
from gateway.formatters.layouts import MarkdownLayout, TextLayout
from gateway.formatters.text import compact, error_fields
from gateway.formatters.values import plain
from gateway.toolspec import ToolResult

if TYPE_CHECKING:
    from gateway.formatters.html import HtmlRenderer

MAX_MARKDOWN_TO_PARSE = 100_000
"""Characters. More would take seconds, so the HTML of a longer result is preformatted text."""


class OutputFormat(StrEnum):
    JSON = "json"
    MARKDOWN = "markdown"
    TEXT = "text"
    HTML = "html"


class ResultMetadata(msgspec.Struct):
    tool_name: str
    """The tool that was called."""
    cached: bool
    """The cache answered, so the tool did not run."""
    format: OutputFormat
    """How `formatted` is written."""
    timestamp: float
    """When the result was made, in seconds since 1970."""
    elapsed_ms: float
    """Milliseconds that the call took."""
    prefetched: bool = False
    """The cache had the result because the gateway made the call before anybody asked."""
    age_seconds: float = 0.0
    """Seconds for which a cached result had been in the cache. It is 0 for any other."""


class MadeFile(msgspec.Struct):
    """A file that a tool made in the workspace."""

    path: str
    """Its path in the workspace."""
    media_type: str
    """Such as `image/png`."""
    size: int
    """In bytes."""
    url: str | None
    """Signed, and needs no key until it expires. Null for a workspace that the gateway does not serve."""


class SignInLink(msgspec.Struct, frozen=True):
    server: str
    """The MCP server that the user must sign in to."""
    url: str
    """For that user alone to open. It works once, within ten minutes."""


class FormattedResult(msgspec.Struct, omit_defaults=True):
    """A result as data, and as the text that the model reads."""

    result: ToolResult
    """The outcome, as data."""
    formatted: str
    """The outcome, as text in the format that was asked for."""
    metadata: ResultMetadata | None = None
    """Which tool ran, when, and for how long."""
    files: list[MadeFile] = []
    """What the call made."""
    sign_in: list[SignInLink] = []
    """Where the user must sign in before the call can succeed."""


class ToolResultFormatter:
    def format_result(
        self,
        result: ToolResult | Any,
        output_format: OutputFormat | str = OutputFormat.JSON,
        include_metadata: bool = True,
        *,
        tool_name: str = "",
        cached: bool = False,
        elapsed_ms: float = 0.0,
    ) -> FormattedResult:
        """Format a `ToolResult`, or the data of a successful one. Raises `ToolError` for data that has no end."""
        if not isinstance(output_format, OutputFormat):
            output_format = _format_named(output_format)
        result = _plain_result(result)
        metadata = None
        if include_metadata:
            metadata = ResultMetadata(tool_name, cached, output_format, time.time(), round(elapsed_ms, 3))
        return FormattedResult(result, self._render(result, output_format), metadata)

    def _render(self, result: ToolResult, output_format: OutputFormat) -> str:
        if output_format is OutputFormat.JSON:
            if result.success and isinstance(result.data, str):
                return compact(result.data)
            return json_text(result.data if result.success else _failure_object(result))
        if output_format is OutputFormat.TEXT:
            return _lay_out(result, TextLayout())
        markdown = _lay_out(result, MarkdownLayout())
        if output_format is OutputFormat.MARKDOWN:
            return markdown
        if len(markdown) > MAX_MARKDOWN_TO_PARSE:
            return self._html.from_text(_lay_out(result, TextLayout()), failed=not result.success)
        return self._html.from_markdown(markdown, failed=not result.success)

    @lazy
    def _html(self) -> "HtmlRenderer":
        from gateway.formatters.html import HtmlRenderer

        return HtmlRenderer()


def _format_named(name: str) -> OutputFormat:
    try:
        return OutputFormat(name.lower())
    except ValueError:
        raise BadRequestError(f"Unknown format {name!r}; use {', '.join(OutputFormat)}.", param="format") from None


def _plain_result(result: Any) -> ToolResult:
    if not isinstance(result, ToolResult):
        return ToolResult(True, plain(result))
    error = None if result.success else plain(str(result.error or "The tool failed, and gave no reason."))
    return ToolResult(
        bool(result.success), plain(result.data), error, attachments=result.attachments, mcp_content=result.mcp_content
    )


def _failure_object(result: ToolResult) -> dict[str, Any]:
    fields = error_fields(str(result.error))
    if result.data is not None:
        fields["data"] = result.data
    return fields


def _lay_out(result: ToolResult, layout: TextLayout) -> str:
    if result.success:
        return layout.render(result.data)
    failure = layout.failure(str(result.error))
    return failure if result.data is None else f"{failure}\n\n{layout.render(result.data)}"
