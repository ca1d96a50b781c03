"""The wire APIs. Each folder holds one, and turns it into the words of `core` and back. Nothing here does I/O.

`base` says what a dialect must do. The other files are shared by all of them: `sse` frames streams, `asking` is the
common part of reading a client's request, with its `parts`. `fields` is that of writing a provider's, and `reading`
that of reading its reply.
`faults` recognises errors, `cures` are changes that a refusal asks for, `tagged` finds calls in text,
`growing` passes long ones on early, `tap` listens to a relayed reply, and `sink` is where one goes.
`hooked` shows a request to a plugin.
"""

from gateway.dialects.base import Destination, Dialect, ReplyWriter
from gateway.dialects.chat import ChatDialect
from gateway.dialects.messages import MessagesDialect
from gateway.dialects.responses import ResponsesDialect

CHAT, RESPONSES, MESSAGES = ChatDialect(), ResponsesDialect(), MessagesDialect()
DIALECTS: dict[str, Dialect] = {each.name: each for each in (CHAT, RESPONSES, MESSAGES)}

__all__ = ["CHAT", "DIALECTS", "MESSAGES", "RESPONSES", "Destination", "Dialect", "ReplyWriter"]
