"""Which server has a resource. A URI stays as it is, unless it would lead to another server, or to several."""

from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

from gateway.api.mcp_server.messages import Json, McpRequest
from gateway.common.lazy import lazy
from gateway.tools.mcp.offer import ServerOffer
from gateway.tools.mcp.reading import reader_name
from gateway.tools.source import Source

if TYPE_CHECKING:
    from gateway.tools.mcp.server import Server


class ResourceHolder(NamedTuple):
    server: "Server"
    offer: ServerOffer
    reader: str
    """The tool that reads its resources."""


def offers(request: McpRequest) -> list[tuple["Server", ServerOffer]]:
    """What each server shows to this caller."""
    viewer = request.services.executor.viewer(request.policy)
    found = [(server, server.offer_for(viewer)) for server in request.services.mcp.servers]
    return [(server, offer) for server, offer in found if offer]


class Uris:
    """Of the servers whose resources one caller may read."""

    def __init__(self, request: McpRequest) -> None:
        self._request = request

    @lazy
    def holders(self) -> list[ResourceHolder]:
        policy = self._request.policy
        tools = self._request.services.executor.tools_of(policy)
        holders = []
        for server, offer in offers(self._request):
            reader = tools.get(reader_name(server, offer))
            if reader and reader.source is server and policy.allows(reader.name):
                holders.append(ResourceHolder(server, offer, reader.name))
        return holders

    def find(self, uri: str) -> tuple[ResourceHolder, str] | None:
        """The one server that has it, and its URI there."""
        for holder in self.holders:
            if uri.startswith(_prefix(holder.server)):
                return holder, uri.removeprefix(_prefix(holder.server))
        found = self._candidates(uri)
        return (found[0], uri) if len(found) == 1 else None

    def public(self, source: Source, uri: str) -> str:
        if not any(each.server is source for each in self.holders):
            return uri
        found = self.find(uri)
        if found and found[0].server is source and found[1] == uri:
            return uri
        return _prefix(source) + uri

    def public_template(self, source: Source, template: str) -> str:
        """Two templates clash where one's beginning, up to its first variable, begins the other."""
        own = _beginning(template)
        for beginning, holder in self._beginnings:
            if holder.server is not source and (own.startswith(beginning) or beginning.startswith(own)):
                return _prefix(source) + template
        return template

    def in_block(self, source: Source, block: Json) -> Json:
        if block["type"] == "resource_link":
            return self.in_resource(source, block)
        if block["type"] == "resource":
            return block | {"resource": self.in_resource(source, block["resource"])}
        return block

    def in_resource(self, source: Source, resource: Json) -> Json:
        return resource | {"uri": self.public(source, resource["uri"])}

    def in_meta(self, source: Source, meta: Json) -> Json:
        """A tool names the resource that holds its app."""
        app: Any = meta.get("ui")
        if isinstance(app, dict) and isinstance(app.get("resourceUri"), str):
            return meta | {"ui": app | {"resourceUri": self.public(source, app["resourceUri"])}}
        return meta

    def _candidates(self, uri: str) -> list[ResourceHolder]:
        if len(self.holders) < 2:
            return self.holders
        if uri in self._listed:
            return list(self._listed[uri].values())
        fitting = {holder.reader: holder for beginning, holder in self._beginnings if uri.startswith(beginning)}
        return list(fitting.values())

    @lazy
    def _listed(self) -> dict[str, dict[str, ResourceHolder]]:
        listed: dict[str, dict[str, ResourceHolder]] = {}
        for holder in self.holders:
            for resource in holder.offer.resources:
                listed.setdefault(resource.uri, {})[holder.reader] = holder
        return listed

    @lazy
    def _beginnings(self) -> list[tuple[str, ResourceHolder]]:
        return [(_beginning(each.uri_template), holder) for holder in self.holders for each in holder.offer.templates]


def _prefix(source: Source) -> str:
    return f"toolway://{quote(source.name, safe='')}/"


def _beginning(template: str) -> str:
    return template.partition("{")[0]
