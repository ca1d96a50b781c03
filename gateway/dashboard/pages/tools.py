"""The tools, how they fare, and a form to try each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from litestar import Response, get
from litestar.params import FromQuery

from gateway.api.request import ApiRequest
from gateway.dashboard.charts import Period
from gateway.dashboard.rendering import ledger_page
from gateway.errors import NotFoundError
from gateway.formatters import OutputFormat
from gateway.tools.python_exec import PythonExec


@dataclass
class Field:
    """A parameter, as an input. What is no plain string is entered as JSON."""

    name: str
    type: str
    required: bool
    description: str
    choices: list[Any]

    @classmethod
    def of(cls, name: str, schema: Any, required: bool) -> "Field":
        schema = schema if isinstance(schema, Mapping) else {}
        options = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
        if len(options) == 1 and isinstance(options[0], Mapping):
            schema = {**options[0], **schema}
        given = schema.get("type", [])
        types = [given] if isinstance(given, str) else [each for each in given if each != "null"]
        kind = types[0] if len(types) == 1 else "JSON"
        choices = [True, False] if kind == "boolean" else schema.get("enum", [])
        return cls(name, "choice" if choices else kind, required, schema.get("description", ""), choices)


@get("/tools")
async def tools_page(request: ApiRequest, period: FromQuery[str] = "24h") -> Response[str]:
    services = request.services
    history = await services.ledger.history("tool", period)
    sums = await history.by("name")
    rows = [(listing, sums[listing.name]) for listing in sorted(services.registry, key=lambda listing: listing.name)]
    shown = Period.of(history, services.sessions.zone)
    left_out = services.registry.left_out()
    return await ledger_page(request, "tools.html", period=shown, rows=rows, left_out=left_out)


@get("/tool")
async def tool_page(request: ApiRequest, name: FromQuery[str], period: FromQuery[str] = "24h") -> Response[str]:
    listing = request.services.registry.get(name)
    if listing is None:
        raise NotFoundError(f"There is no tool named {name[:100]!r}.")
    history = (await request.services.ledger.history("tool", period)).where("name", name)
    schema = listing.describe()["parameters"]
    properties = schema.get("properties", {})
    required = schema.get("required", ())
    return await ledger_page(
        request,
        "tool.html",
        listing=listing,
        schema=schema,
        fields=[Field.of(field, properties[field], field in required) for field in properties],
        formats=list(OutputFormat),
        period=Period.of(history, request.services.sessions.zone),
        tally=(await history.by("name"))[name],
        takes_files="path" in properties or name == PythonExec.name,
    )
