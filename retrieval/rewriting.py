"""Makes a follow-up such as "and its port?" self-contained, with a light model."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

Rewriter = Callable[[list[dict[str, str]]], Awaitable[str]]
"""Sends chat messages to a model, and returns the text of its reply."""
Messages = Sequence[Mapping[str, Any]]

TIMEOUT_SECONDS = 8
MAX_REWRITE_CHARS = 500
INSTRUCTION = (
    "Rewrite the search query so that it can be understood without the conversation: replace pronouns and fill in "
    "what is implied. Keep its language, names and numbers. If it already stands alone, repeat it. "
    "Do not answer it. Reply with the query alone, on one line."
)

log = logging.getLogger("toolway.knowledge")


def transcript(messages: Messages) -> str:
    """The recent turns as the rewriter sees them. Empty for a first question, which follows nothing."""
    turns = [(m["role"], _text(m.get("content"))) for m in messages if m.get("role") in ("user", "assistant")]
    turns = [(role, text) for role, text in turns if text]
    roles = [role for role, _ in turns]
    if roles.count("user") < 2 and roles != ["user", "assistant"]:
        return ""
    return "\n".join(f"{role}: {text[:600]}" for role, text in turns[-6:])


def _text(content: Any) -> str:
    return " ".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""


async def rewrite(query: str, messages: Messages, rewriter: Rewriter) -> str:
    """The query made self-contained, or as it is if the model fails."""
    conversation = transcript(messages)
    if not conversation:
        return query
    prompt = [
        {"role": "system", "content": INSTRUCTION},
        {"role": "user", "content": f"Conversation:\n{conversation}\n\nSearch query: {query}"},
    ]
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            reply = (await rewriter(prompt)).rpartition("</think>")[2].strip().strip('"“”')
    except Exception as error:
        log.warning("The query could not be rewritten, so it is used as it is: %r", error)
        return query
    return reply if reply and len(reply) <= MAX_REWRITE_CHARS and "\n" not in reply else query
