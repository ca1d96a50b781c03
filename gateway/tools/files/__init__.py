"""The workspace, a folder that no path can leave, and the tools that read, write and list its files."""

from gateway.tools.files.tools import FileList, FileRead, FileWrite
from gateway.tools.files.workspace import FileInfo, Workspace, WorkspaceError

__all__ = ["FileInfo", "FileList", "FileRead", "FileWrite", "Workspace", "WorkspaceError"]
