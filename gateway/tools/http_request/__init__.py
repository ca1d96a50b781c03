"""The `http_request` tool: its settings, the rules on hosts and addresses, the guarded connection, and page text."""

from gateway.tools.http_request.settings import HttpRequestSettings

__all__ = ["HttpRequestSettings"]
