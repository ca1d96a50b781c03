"""The built-in tools, one file or folder each, and the MCP client. `process` runs their child processes."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gateway.tools.knowledge import KnowledgeBaseTool

__all__ = ["KnowledgeBaseTool"]


def __getattr__(name: str) -> Any:
    if name == "KnowledgeBaseTool":
        from gateway.tools.knowledge import KnowledgeBaseTool

        return KnowledgeBaseTool
    raise AttributeError(name)
