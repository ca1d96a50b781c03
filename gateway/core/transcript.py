"""Making a list of messages into one that the strictest chat templates accept."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import groupby

from gateway.core.calls import short_id
from gateway.core.messages import SYSTEM_ROLES, Message, call_ids, one_system_message, parts_of, role_of, text_of
from gateway.core.tokens import clip, estimate

RECAP_TOKENS = 30
REMINDER = "<system-reminder>"

_REMINDER_ENDS = "</system-reminder>"
_GO_ON = {"role": "user", "content": "Go on."}
_INTERRUPTED = {"role": "assistant", "content": "(I was interrupted before I could answer.)"}
_CLIPPED = "\n[Cut to fit the context window.]"


def split_instructions(messages: list[Message]) -> tuple[Message | None, list[Message]]:
    """The instructions that open a conversation, as one message, and the rest.

    Later ones stay in their places. Moved to the front, each would change the start of the prompt, and so cost all that
    the provider has cached.
    """
    count = leading_instructions(messages)
    return one_system_message(messages[:count]), messages[count:]


def leading_instructions(messages: Sequence[Message]) -> int:
    for index, message in enumerate(messages):
        if message["role"] not in SYSTEM_ROLES:
            return index
    return len(messages)


def as_reminder(instructions: Message) -> Message:
    """Later instructions as a user's message, for an API in which only the first message can be the system's."""
    text = text_of(instructions)
    if not text.startswith(REMINDER):
        text = f"{REMINDER}\n{text}\n{_REMINDER_ENDS}"
    return {"role": "user", "content": text}


def order_with_results_first(messages: Sequence[Message]) -> list[int]:
    """The messages' indexes, with each result moved ahead of whatever came between it and its call."""
    caller: dict[str, int] = {}
    places = []
    last_reply = leading_instructions(messages) - 1
    for index, message in enumerate(messages):
        if message["role"] == "tool":  # with no call here, it may answer one that is stored
            places.append(caller.get(message["tool_call_id"], last_reply))
            continue
        places.append(index)
        if message["role"] == "assistant":
            last_reply = index
            for call in message.get("tool_calls") or ():
                caller[call["id"]] = index
    return sorted(range(len(messages)), key=places.__getitem__)


def with_results_first(messages: list[Message]) -> list[Message]:
    if "tool" not in map(role_of, messages):
        return messages
    return [messages[index] for index in order_with_results_first(messages)]


def in_legal_order(system: Message | None, messages: list[Message]) -> list[Message]:
    """Results are in call order, no user message follows one straight away, none is empty, and one is a user's."""
    ordered = [system] if system else []
    if "user" not in map(role_of, messages):
        ordered.append(_GO_ON)
    results: list[Message] = []
    end_of_results = 0  # in `ordered`, while nothing but instructions has followed them
    for message in messages:
        role = message["role"]
        if role == "tool":
            results.append(message)
            continue
        if results:
            ordered += _in_call_order(results, ordered[-1])
            results = []
            end_of_results = len(ordered)
        if end_of_results and role not in SYSTEM_ROLES:
            if role == "user" and not _is_only_a_reminder(message):
                ordered.insert(end_of_results, _INTERRUPTED)
            end_of_results = 0
        if role == "assistant" and not (message.get("content") or message.get("tool_calls")):
            message = message | {"content": message.get("refusal") or "(No answer.)"}
        ordered.append(message)
    if results:
        ordered += _in_call_order(results, ordered[-1])
    return ordered


def _in_call_order(results: list[Message], caller: Message) -> list[Message]:
    if len(results) == 1:
        return results
    position = {call_id: index for index, call_id in enumerate(call_ids(caller))}
    return sorted(results, key=lambda result: position.get(result["tool_call_id"], 0))


def _is_only_a_reminder(message: Message) -> bool:
    text = text_of(message).strip()
    return text.startswith(REMINDER) and text.endswith(_REMINDER_ENDS)


def join_user_messages(messages: list[Message]) -> list[Message]:
    """Make one message of each row of user messages."""
    joined: list[Message] = []
    for role, group in groupby(messages, key=role_of):
        row = list(group)
        if role != "user" or len(row) == 1:
            joined += row
        elif all(isinstance(message["content"], str) for message in row):
            joined.append(row[0] | {"content": "\n\n".join(message["content"] for message in row)})
        else:
            joined.append(row[0] | {"content": [part for message in row for part in parts_of(message)]})
    return joined


def with_legal_ids(messages: list[Message], legal: re.Pattern[str]) -> list[Message]:
    """Rename the calls whose ids a provider would refuse, as illegal or as repeated.

    A new id is nine letters and digits. It is the same in every request, so the provider's prompt cache holds.
    """
    uses: Counter[str] = Counter()
    waiting: defaultdict[str, deque[str]] = defaultdict(deque)  # by the given id, the ids that await a result

    def id_for(given: str) -> str:
        uses[given] += 1
        keeps = uses[given] == 1 and legal.fullmatch(given)
        call_id = given if keeps else short_id(f"{uses[given]}:{given}")
        waiting[given].append(call_id)
        return call_id

    renamed = []
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting.clear()
            message = message | {"tool_calls": [call | {"id": id_for(call["id"])} for call in calls]}
        elif message["role"] == "tool" and (ids := waiting[message["tool_call_id"]]):
            message = message | {"tool_call_id": ids.popleft()}
        renamed.append(message)
    return renamed


def recap(summary: str, following: list[Message]) -> list[Message]:
    """What stands in for summarised messages. It is the assistant's own note, since it may quote a hostile page."""
    note = {"role": "assistant", "content": f"Summary of the conversation so far:\n{summary}"}
    return [note] if following and following[0]["role"] == "user" else [note, _GO_ON]


def clip_results(messages: list[Message], tokens: int, room: int) -> tuple[list[Message], int]:
    """Shorten the tool results evenly, the short ones last, and return the messages with their new estimate."""
    sizes = {i: estimate(text_of(message)) for i, message in enumerate(messages) if message["role"] == "tool"}
    left = room - (tokens - sum(sizes.values()))
    clipped = list(messages)
    for done, (index, size) in enumerate(sorted(sizes.items(), key=lambda item: item[1])):
        share = max(left // (len(sizes) - done), 40)
        if size > share:
            text = clip(text_of(messages[index]), share - estimate(_CLIPPED)) + _CLIPPED
            clipped[index] = messages[index] | {"content": text}
            tokens -= size - share
        left -= min(size, share)
    return clipped, tokens
