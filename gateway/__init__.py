"""Toolway: an OpenAI-compatible gateway that gives any model tools."""

from gateway.toolspec import Tool, ToolContext, ToolError, ToolResult, tool

__all__ = ["Tool", "ToolContext", "ToolError", "ToolResult", "tool"]
