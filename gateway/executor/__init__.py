"""Running tools. The `registry` holds them, and every call, from wherever it comes, passes the one `executor`.

On its way (`calls`) it meets the hooks of `plugins`, the check of its `arguments` and its `guards`, which are
`rules` and `waits`. A long result is cut into `pages`. `spelling` finds a guard that names no tool.

`loading` finds the user's tools and plugins. `validation` is the check itself, and
`schema_cost` says where it may run. `additions` keeps what hooks add out of errors.

A `running` call has a `clock`, and can ask for its user's `credentials`. `untrusted` guards against injected text,
`caching` says who shares a result, `cache_tags` what ends it, and `attachments` saves its files, to which `links` lead.
What the model is told of a tool is its `portable` schema and, for code, its entry in `signatures`. Among many tools it
gets a `search`, whose order is the `ranking`.
"""

from gateway.executor.calls import Approval, CallReport, CallSite, ToolCall
from gateway.executor.executor import ToolExecutor
from gateway.executor.plugins import ModelRequest, Plugin, Plugins
from gateway.executor.registry import Listing, ToolRegistry
from gateway.executor.waits import Waits

__all__ = [
    "Approval",
    "CallReport",
    "CallSite",
    "Listing",
    "ModelRequest",
    "Plugin",
    "Plugins",
    "ToolCall",
    "ToolExecutor",
    "ToolRegistry",
    "Waits",
]
