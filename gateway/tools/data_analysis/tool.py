"""The `data_analysis` tool."""

import asyncio
import logging
import tempfile
from collections.abc import Mapping
from typing import Any

import msgspec

from gateway.tools.data_analysis.request import Arguments, Request
from gateway.tools.data_analysis.settings import DataAnalysisSettings
from gateway.tools.files import Workspace
from gateway.tools.files.text import ENCODING
from gateway.tools.process import Command, supervise
from gateway.toolspec import Tool, ToolContext, ToolError, in_thread

log = logging.getLogger("toolway")


class DataAnalysis(Tool):
    name = "data_analysis"
    description = (
        "Analyse a CSV, TSV, JSON, JSONL, Parquet or xlsx file in the workspace. Without sql: its columns, types, "
        "statistics and first rows; start with that. With sql: a DuckDB SELECT over the table `data`. "
        "The notes say how the file was read. Pass the other arguments only when a note or an error calls for them."
    )
    parameters = {
        "type": "object",
        "properties": {
            "path": {"type": "string", "description": "Relative to the workspace, such as sales.csv"},
            "sql": {"type": "string", "description": 'Such as: SELECT region, sum("Net sales") FROM data GROUP BY 1'},
            "sheet": {"type": "string", "description": "A workbook's sheet, or the key of a list in a JSON object"},
            "header_row": {"type": "integer", "minimum": 0, "description": "The row of column names; 0 for none"},
            "delimiter": {"type": "string", "minLength": 1, "maxLength": 1},
            "decimal": {"type": "string", "enum": [".", ","], "description": "The decimal mark"},
            "date_order": {"type": "string", "enum": ["DMY", "MDY", "YMD"]},
            "encoding": ENCODING,
        },
        "required": ["path"],
        "additionalProperties": False,
    }
    cache = True

    def __init__(self, settings: DataAnalysisSettings) -> None:
        self.settings = settings
        self._slots = asyncio.Semaphore(settings.max_concurrent)

    async def cache_version(self, arguments: Mapping[str, Any], ctx: ToolContext) -> str:
        return await in_thread(lambda: f"{Workspace(ctx.workspace, 0).version(arguments['path'])}:{ctx.max_chars}")

    async def execute(self, ctx: ToolContext, **given: Any) -> Any:
        try:
            arguments = msgspec.convert(given, Arguments, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise ToolError(f"Invalid arguments for {self.name}: {error}") from None
        async with self._slots:
            file = await in_thread(lambda: Workspace(ctx.workspace, 0).open(arguments.path))
            with file, tempfile.TemporaryDirectory(prefix="toolway-") as scratch:
                outcome = await supervise(
                    Command.python("-m", f"{__package__}.worker", descriptors=[file.fileno()]),
                    msgspec.json.encode(Request(arguments, self.settings, file.fileno(), scratch, ctx.max_chars)),
                    memory_mb=self.settings.memory_mb,
                    max_output_bytes=4 * ctx.max_chars + (1 << 20),
                )
        if outcome.stopped:
            raise ToolError(f"The analysis was stopped: {outcome.stopped}.")
        if outcome.status:
            log.error(
                "data_analysis exited with %d: %s", outcome.status, outcome.stderr[-2000:].decode(errors="replace")
            )
            raise ToolError(f"The analysis of {arguments.path!r} crashed. The file may be damaged, or too large.")
        reply = msgspec.json.decode(outcome.stdout)
        if "error" in reply:
            raise ToolError(reply["error"])
        return reply
