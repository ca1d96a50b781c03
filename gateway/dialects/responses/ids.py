"""The ids that the gateway gives to responses and their items. Each holds the id of its turn, so it needs no index."""

import re

from gateway.dialects.asking import SEAL

_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "mcp_call": "mcp",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
    "shell_call": "sh",
    "local_shell_call": "lsh",
    "apply_patch_call": "apc",
    "compaction": "cmp",
}
_OURS = re.compile(rf"(?:[a-z]{{2,4}}_tw|{re.escape(SEAL)})([0-9a-f]{{24}})(?:i?\d{{1,9}})?")
_INPUT_INDEX = re.compile(r"i\d{1,9}\Z")


def of_response(turn_id: str) -> str:
    return f"resp_tw{turn_id}"


def of_output(kind: str, turn_id: str, index: int) -> str:
    return f"{_PREFIXES.get(kind, 'item')}_tw{turn_id}{index}"


def of_input(kind: str, turn_id: str, index: int) -> str:
    return f"{_PREFIXES.get(kind, 'item')}_tw{turn_id}i{index}"


def turn_in(identifier: str | None) -> str | None:
    """From the id of a response or an item, or from our stand-in for sealed reasoning. None for a provider's."""
    found = identifier and _OURS.fullmatch(identifier)
    return found[1] if found else None


def is_of_input(item_id: str) -> bool:
    return bool(_INPUT_INDEX.search(item_id))
