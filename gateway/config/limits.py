"""The limits on sizes and times."""

from typing import Annotated

from msgspec import Meta

from gateway.config.section import MIB, Count, Seconds, SecondsOrZero, Section


class Limits(Section, kw_only=True, frozen=True):
    """Passing one gives a quick error that names it."""

    body_bytes: Count = 32 * MIB
    """A request's body."""
    json_depth: Annotated[int, Meta(ge=8, le=256)] = 128
    """The nesting of a request's JSON."""
    json_values: Count = 500_000
    """The values in a request's JSON, at any depth."""
    messages: Count = 20_000
    """The messages of one chat request."""
    header_bytes: Annotated[int, Meta(ge=1024)] = 64 * 1024
    """A request's URL and headers together, under `toolway serve`."""
    header_seconds: Seconds = 60
    """The wait for all of a request's headers, under `toolway serve`."""
    upload_bytes: Count = 100 * MIB
    """An uploaded file."""
    workspace_bytes: Count = 1024 * MIB
    """All the files of one workspace."""
    link_seconds: Seconds = 86400
    """How long a link in `gateway.files` or `gateway.sources` works."""
    reply_bytes: Count = 64 * MIB
    """An upstream reply that the gateway has to hold in memory."""
    tool_seconds: Seconds = 30
    """One tool call, unless the tool has its own `timeout`."""
    result_chars: Annotated[int, Meta(ge=500)] = 32_000
    """A result as the model sees it; never more than a quarter of the window."""
    calls_per_step: Count = 64
    """Tool calls in one step. Those past it get an error result."""
    prefetches_per_source: Count = 8
    """Prefetches that one process has in flight to one API, MCP server or module."""
    tools_shown: Annotated[int, Meta(ge=1, le=126)] = 64
    """With more tools than this, the model gets `search_tools` and `call_tool` in their place."""
    upstream_header_seconds: Seconds = 600
    """The wait for an upstream's response headers."""
    stream_silence_seconds: Seconds = 300
    """Silence in an upstream's reply."""
    turn_seconds: Seconds = 900
    """A whole turn, less the time that a background one waits in the queue or for an approval."""
    keep_alive_seconds: Seconds = 10
    """Silence in an auto-mode stream until a comment is sent."""
    concurrent_turns: Count = 4096
    """Turns at once in one process; further ones get 503."""
    background_runs: Count = 64
    """Background responses that one process works on at once. A key with none running gets one more."""
    queued_runs: Count = 1000
    """Background responses of one key that are queued or running; further ones get 429."""
    run_tries: Count = 5
    """Times that a background response is taken up without getting any further, before it fails."""
    shutdown_seconds: SecondsOrZero = 30
    """How long running turns have to finish after SIGTERM."""
