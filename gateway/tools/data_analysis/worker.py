"""One call, in a process of its own, which can be killed, can crash, and gives its memory back."""

import gc
import os
import re
import sys
import threading
from typing import Any

import duckdb
import msgspec

from gateway.tools.data_analysis import answers, charts, exports, sources
from gateway.tools.data_analysis.request import CHART_FILE, TABLE_FILE, AnalysisRequest
from gateway.tools.data_analysis.table import Table
from gateway.toolspec import ToolError


def analyse(request: AnalysisRequest) -> dict[str, Any]:
    arguments = request.arguments
    settings = request.settings
    database = duckdb.connect(
        config={
            "threads": settings.threads,
            "memory_limit": f"{settings.memory_mb * 3 // 4}MiB",
            "temp_directory": "",
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
        }
    )
    table = Table(database, arguments)
    table.run("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    doing = f"{arguments.path!r} cannot be read"
    querying = False
    try:
        with os.fdopen(request.descriptor, "rb") as file:
            if request.is_kept:
                sources.load_kept(table, file)
            else:
                sources.load(table, file, may_keep=settings.kept_mb > 0)
        table.run("SET enable_external_access = false; SET lock_configuration = true")
        if not arguments.has_query:
            return answers.profile(table, request.max_chars)
        doing = "The query failed"
        querying = True
        return _answer(table, request)
    except (duckdb.OutOfMemoryException, MemoryError):
        raise ToolError(f"{doing}: it needs more than {settings.memory_mb} MiB of memory (memory_mb).") from None
    except duckdb.PermissionException:
        raise ToolError("The query can read only the table `data`: no other file, and no network.") from None
    except duckdb.Error as error:
        # DuckDB's advice on a file is about options that the model does not have.
        cause = re.split(r"\n\nLINE |\s+Try auto-detecting|\s+Did you mean '|\nPossible ", str(error))[0][:1000]
        raise ToolError(f"{doing}: {cause}{answers.hint(table) if querying else ''}") from None


def _answer(table: Table, request: AnalysisRequest) -> dict[str, Any]:
    arguments = request.arguments
    result = answers.select(table)
    saved = {}
    if arguments.makes_files:
        result.to_table(exports.RESULT)  # so that the rows, the chart and the file agree, even with random()
        result = table.database.table(exports.RESULT)
    if arguments.chart:
        table.notes += charts.draw(result, arguments.chart, CHART_FILE)
    if arguments.save_as and arguments.save_as.lower().endswith(".xlsx"):
        saved = {"saved_rows": exports.write_xlsx(table.database, TABLE_FILE)}
    elif arguments.save_as:
        saved = {"saved_rows": exports.write_csv(table.database, TABLE_FILE, request.quota_bytes)}
    return answers.query(table, result, request.settings.max_rows, request.max_chars) | saved


def die_with_gateway() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    if not (line := sys.stdin.buffer.readline().strip()):  # the gateway is trying whether we can start
        return
    request = msgspec.json.decode(line, type=AnalysisRequest)
    threading.Thread(target=die_with_gateway, daemon=True).start()
    os.chdir(request.scratch)
    gc.disable()  # a million rows would set it off all the time, and the process is short-lived
    try:
        reply = analyse(request)
    except ToolError as error:
        reply = {"error": str(error)[: request.max_chars]}
    sys.stdout.buffer.write(msgspec.json.encode(reply))
    sys.stdout.buffer.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
