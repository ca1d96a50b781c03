"""The MCP client: it connects to each configured server, and offers what that has as ours.

A `server` chooses each caller's `connection`, which its `pool` holds. A connection reads the server's `offer`, and the
`catalog` says who sees which. `oauth` signs users in, and its requests pass the `guard`.

Only `settings`, `servers` and `records` can be imported without loading the SDK, which takes about a second.

What the gateway does when a server fails:

- It is down or slow at start-up: starts without it after 10 s, and adds its tools once it is up.
- Its lists change: reads them again when told, and after their `ttlMs`, or else 30 s. A user's own are read only when
  that user asks.
- It answers 429: keeps the connection, and reads no list until its `Retry-After`. A call that gets it fails, and says
  when to try again.
- A call passes its `timeout`: gives an error, and cancels the call at the server.
- It stops answering: ends the program or connection after `connect_timeout`, and starts again.
- It dies, or the connection breaks: tells running calls that they may have run, and never repeats them.
- It has forgotten the protocol session, as after a restart: connects again, and repeats the calls that it turned away.
- It stays away: keeps its tools listed, and tries again at each call and every 0.5 to 30 s.
"""

from gateway.tools.mcp.servers import McpServers, McpStatus
from gateway.tools.mcp.settings import McpServerSettings

__all__ = ["McpServerSettings", "McpServers", "McpStatus"]
