"""The words of a confirmation in a chat: the gateway's question, and the user's yes."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from gateway.core.messages import Message, attachments_of, text_of
from gateway.executor import Approval

NOT_YET_RUN = (
    "This call has not run. It needs the user's confirmation, for which the gateway now asks. If they confirm it in "
    "time, the call is made again for you, and you get its result. With no such result, it has still not run, "
    "unless their whole reply is a bare yes. That one came late or came twice, so the call may have run the first "
    "time: tell them so, and check before you make it again."
)

_REFERENCE = re.compile(r"\(ask_tw([0-9a-f]{24})\d{1,9}\)\s*\Z")
_REFERENCE_CHARS = 60
_MARKUP = re.compile(r"[`<]|(?<=\])\(")


def wait_id(turn_id: str, index: int) -> str:
    """It holds the id of its turn, as the id of any item of a response does."""
    return f"ask_tw{turn_id}{index}"


def question(approvals: Sequence[Approval]) -> str:
    """It ends with an id, by which a client's copy of it leads back to its turn."""
    calls = [f"`{each.tool_name}`\n```json\n{_inert(each.arguments)}\n```" for each in approvals]
    which = "this call" if len(calls) == 1 else f"these {len(calls)} calls"
    how = f'Reply "yes" to run {which}. Any other reply refuses. ({approvals[0].id})'
    return "\n\n".join([f"Please confirm {which}:", *calls, how])


def as_the_model_sees_it(approvals: Sequence[Approval]) -> Message:
    """It is not shown the question, which it would learn to imitate."""
    names = ", ".join(each.tool_name for each in approvals)
    return {"role": "assistant", "content": f"I need your confirmation before this runs: {names}."}


def turn_that_asked(message: Message) -> str | None:
    found = _REFERENCE.search(text_of(message)[-_REFERENCE_CHARS:])
    return found[1] if found else None


def is_yes(message: Message, other_words: Iterable[str]) -> bool:
    """The word must be the whole message."""
    return not attachments_of(message) and _bare(text_of(message)) in map(_bare, ("yes", *other_words))


def _bare(text: str) -> str:
    return text.strip().rstrip(".!\u3002\uff01").casefold()


def _inert(arguments: dict[str, Any]) -> str:
    """JSON in which nothing is invisible, and nothing can end its block or become a tag, a link or an image."""
    lines = json.dumps(arguments, ensure_ascii=False, indent=2).split("\n")
    visible = "\n".join(line if line.isprintable() else "".join(map(_visible, line)) for line in lines)
    return _MARKUP.sub(lambda mark: f"\\u{ord(mark[0]):04x}", visible)


def _visible(character: str) -> str:
    return character if character.isprintable() else json.dumps(character)[1:-1].replace("\x7f", "\\u007f")
