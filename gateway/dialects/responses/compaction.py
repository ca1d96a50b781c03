"""Compaction on any model: it is asked for a summary, and the item that the client gets holds that summary whole.

So nothing is stored, and the item never expires. It is encoded and not encrypted: it tells a client only of its own
conversation, and a client that forges one gains no more than by writing an assistant's message.
"""

import base64
from typing import Any

Item = dict[str, Any]

TRIGGER = "compaction_trigger"
REQUEST = (
    "The conversation so far is about to be replaced by a summary. Write that summary now, and nothing else. Someone "
    "must be able to carry on from it alone, so keep the goals, the decisions, what has been done, what is left to do, "
    "and the names, paths, numbers and results that still matter. Call no tool."
)

_PREFIX = "toolway.summary.1."


def sealed(summary: str) -> str:
    return _PREFIX + base64.urlsafe_b64encode(summary.encode()).decode()


def is_ours(content: Any) -> bool:
    return isinstance(content, str) and content.startswith(_PREFIX)


def summary_in(item: Item) -> str | None:
    """None for any other item, and for a provider's compaction, which only that provider can read."""
    content = item.get("encrypted_content")
    if item.get("type") != "compaction" or not is_ours(content):
        return None
    try:
        return base64.urlsafe_b64decode(str(content).removeprefix(_PREFIX)).decode() or None
    except ValueError:
        return None


def outlasts_compaction(item: Item) -> bool:
    """What the user and the application said stays word for word."""
    return item.get("type") in (None, "message") and item.get("role") in ("user", "system", "developer")
