"""The `http_request` tool: its settings, the rules on hosts and addresses, the guarded connection, and page text."""

from gateway.tools.http_request.settings import HttpRequestSettings
from gateway.tools.http_request.tool import HttpRequest

__all__ = ["HttpRequest", "HttpRequestSettings"]
