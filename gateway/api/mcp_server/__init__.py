"""The gateway as an MCP server. It is imported on first use, since the SDK takes about a second to load.

The SDK checks each message. Its own server is not used: that keeps a client's state in one process, and we keep it in
the store, so that any replica can take any message.

| file | job |
|---|---|
| `http`, `stdio` | The two transports |
| `messages` | Reading a message; the `Client` that sent it, and an `McpRequest` |
| `methods` | What answers each method; the handshake; notifications |
| `tools`, `resources`, `prompts` | Their lists, and their results in MCP's terms |
| `calls` | A call under way: its progress and its cancellation |
| `questions` | A question to the client's user, and the way back for its answer |
| `rounds` | A call that outlasts its request, since the newer protocol ends one at each question |
| `changes` | The stream of change notices |
"""
