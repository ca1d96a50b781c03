"""The `data_analysis` tool."""

import asyncio
import logging
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import msgspec

from gateway.tools import bubblewrap
from gateway.tools.data_analysis.kept import KeptTables, TableKey
from gateway.tools.data_analysis.request import CHART_FILE, KEPT_FILE, TABLE_FILE, AnalysisRequest, Arguments
from gateway.tools.data_analysis.settings import DataAnalysisSettings
from gateway.tools.data_analysis.stability import is_stable
from gateway.tools.files import Workspace
from gateway.tools.files.media import save_new
from gateway.tools.files.text import ENCODING
from gateway.tools.files.workspace import WorkspaceError
from gateway.tools.process import Command, supervise
from gateway.toolspec import Attachment, Tool, ToolContext, ToolError, ToolResult, in_thread

log = logging.getLogger("toolway")

_WORKER = f"{__package__}.worker"
_CHARS_FOR_PATHS = 200
_EXTRA = ("duckdb", "matplotlib", "python_calamine", "xlsxwriter")


class _Rows(TypedDict):
    """What a query gives. Code has little use for a profile."""

    rows: list[dict[str, Any]]
    truncated: NotRequired[bool]
    notes: NotRequired[list[str]]


class DataAnalysis(Tool):
    name = "data_analysis"
    description = (
        "Analyse a CSV, JSON, Parquet or xlsx file. Start with only path, for its columns. "
        "sql is DuckDB over the table `data`. chart draws its rows (first column is x), save_as exports them."
    )
    parameters = {
        "type": "object",
        "properties": {
            "path": {"type": "string"},
            "sql": {"type": "string"},
            "chart": {
                "type": "object",
                "properties": {
                    "type": {"type": "string", "enum": ["bar", "line", "scatter", "pie"]},
                    "title": {"type": "string"},
                    "x_label": {"type": "string"},
                    "y_label": {"type": "string"},
                },
                "additionalProperties": False,
            },
            "save_as": {"type": "string"},
            # The rest are rare. The note or the error that calls for one says how to use it.
            "sheet": {"type": "string"},
            "header_row": {"type": "integer", "minimum": 0},
            "delimiter": {"type": "string", "minLength": 1, "maxLength": 1},
            "decimal": {"type": "string", "enum": [".", ","]},
            "date_order": {"type": "string", "enum": ["DMY", "MDY", "YMD"]},
            "encoding": ENCODING,
        },
        "required": ["path"],
        "additionalProperties": False,
    }
    returns = msgspec.json.schema(_Rows)
    cache = True

    def __init__(self, settings: DataAnalysisSettings, quota_bytes: int = 1 << 30) -> None:
        self.settings = settings
        self._quota_bytes = quota_bytes
        self._slots = asyncio.Semaphore(settings.max_concurrent)
        self._kept = KeptTables(settings.kept_mb << 20)
        self._confines: bool | None = None

    @staticmethod
    def how_to_install() -> str | None:
        """None if all that its worker imports is there."""
        if all(map(find_spec, _EXTRA)):
            return None
        return 'data_analysis needs the data extra. Run `pip install ".[data]"` in your clone of Toolway.'

    async def cache_version(self, arguments: Mapping[str, Any], ctx: ToolContext) -> str | None:
        if arguments.get("chart") is not None or arguments.get("save_as"):
            return None  # the file that an earlier call made may be gone
        if not is_stable(arguments.get("sql") or ""):
            return None
        return await in_thread(lambda: f"{Workspace(ctx.workspace).version(arguments['path'])}:{ctx.max_chars}")

    async def execute(self, ctx: ToolContext, **given: Any) -> ToolResult:
        arguments = _checked(given)
        workspace = Workspace(ctx.workspace, self._quota_bytes)
        async with self._slots:
            key = await in_thread(lambda: TableKey.of(workspace, arguments))
            kept = self._kept.open(key)
            file = kept or await in_thread(lambda: workspace.open(arguments.path))
            with file, tempfile.TemporaryDirectory(prefix="toolway-") as folder:
                scratch = Workspace(Path(folder))
                request = AnalysisRequest(
                    arguments=arguments,
                    settings=self.settings,
                    descriptor=file.fileno(),
                    scratch=folder,
                    max_chars=ctx.max_chars - (_CHARS_FOR_PATHS if arguments.makes_files else 0),
                    quota_bytes=self._quota_bytes,
                    is_kept=kept is not None,
                )
                try:
                    reply = await self._ask(request)
                finally:  # a query that fails is tried again
                    with suppress(WorkspaceError):
                        self._kept.add(key, scratch.open(KEPT_FILE))
                made = await in_thread(lambda: _keep_files(arguments, scratch, workspace))
        return ToolResult(data=reply | made, attachments=[Attachment(path=path) for path in made.values()])

    async def _command(self, request: AnalysisRequest) -> Command:
        """Under bubblewrap where that works, which the first call finds out."""
        confined = bubblewrap.confined_worker(_WORKER, request.scratch, [request.descriptor])
        if confined and self._confines is None:
            trial = await supervise(confined, b"", memory_mb=1024, max_output_bytes=100_000)
            self._confines = not trial.status
            why_not = f"; it failed: {trial.stderr.decode(errors='replace').strip()[-300:]}" if trial.status else ""
            log.info("data_analysis runs %s bubblewrap%s", "in" if self._confines else "without", why_not)
        if confined and self._confines:
            return confined
        return Command.python("-m", _WORKER, descriptors=[request.descriptor])

    async def _ask(self, request: AnalysisRequest) -> dict[str, Any]:
        outcome = await supervise(
            await self._command(request),
            msgspec.json.encode(request),
            memory_mb=self.settings.memory_mb,
            max_output_bytes=4 * request.max_chars + (1 << 20),
        )
        if outcome.stopped:
            raise ToolError(f"The analysis was stopped: {outcome.stopped}.")
        if outcome.status:
            log.error(
                "data_analysis exited with %d: %s", outcome.status, outcome.stderr[-2000:].decode(errors="replace")
            )
            raise ToolError(
                f"The analysis of {request.arguments.path!r} crashed. The file may be damaged, or too large."
            )
        reply: dict[str, Any] = msgspec.json.decode(outcome.stdout)
        if "error" in reply:
            raise ToolError(reply["error"])
        return reply


def _checked(given: dict[str, Any]) -> Arguments:
    try:
        arguments = msgspec.convert(given, Arguments, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ToolError(f"Invalid arguments for data_analysis: {error}") from None
    if arguments.makes_files and not arguments.has_query:
        raise ToolError("chart and save_as take the result of `sql`, so give a query.")
    if arguments.save_as and not arguments.save_as.lower().endswith((".csv", ".xlsx")):
        raise ToolError("save_as must end in .csv or .xlsx.")
    return arguments


def _keep_files(arguments: Arguments, scratch: Workspace, workspace: Workspace) -> dict[str, str]:
    """Move what the worker made into the workspace, and return the paths by their fields in the result."""
    wanted = {}
    if arguments.chart:
        words = re.findall(r"[^\W_]+", (arguments.chart.title or "").lower())
        wanted["chart"] = CHART_FILE, f"{'-'.join(words)[:50] or 'chart'}.png"
    if arguments.save_as:
        wanted["saved_as"] = TABLE_FILE, arguments.save_as
    paths = {}
    for field, (made, name) in wanted.items():
        with scratch.open(made) as file:
            paths[field] = save_new(workspace, name, file)
    return paths
