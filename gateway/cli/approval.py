"""A call that waits for a person: ask whoever is at the terminal, or else say how to decide it."""

import asyncio
import signal
import sys
import termios
from contextlib import suppress

from gateway.assembly import Kit
from gateway.cli.display import Display
from gateway.errors import ConflictError, NotFoundError
from gateway.executor import Approval
from gateway.store import MemoryStore

_POLL_SECONDS = 0.25


class _InterruptedError(Exception):
    """Ctrl-C at the prompt, where it is a key and not a signal."""


async def handle(approval: Approval, kit: Kit, display: Display) -> None:
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        await _announce(approval, kit, display)
    elif await _is_waiting(approval, kit):
        with display.paused():
            termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before the question is no answer to it
            display.say(f"{approval.tool_name} needs your approval.", "bold yellow")
            _show(approval, display)
            await _ask(approval, kit, display)


def _show(approval: Approval, display: Display) -> None:
    if cause := approval.caused_by:
        display.say(f"The conversation holds untrusted text from {cause.tool_name}, which may have asked for this.")
    display.show_arguments(approval.arguments)


async def _announce(approval: Approval, kit: Kit, display: Display) -> None:
    display.say(f"{approval.tool_name} is waiting for approval, and there is no terminal to ask on.", "bold yellow")
    _show(approval, display)
    if isinstance(kit.store, MemoryStore):
        display.say("No server can see it, since sessions.store is memory, so it is refused.")
        await _decide(approval, kit, False, "There was nobody to ask.")
    else:
        display.say(
            "With `toolway serve` running on the same configuration, decide it in the dashboard or with "
            f"POST /api/approvals/{approval.id}. It is refused after {kit.config.approvals.timeout:g} s "
            "(approvals.timeout)."
        )


async def _ask(approval: Approval, kit: Kit, display: Display) -> None:
    """The question is withdrawn if the approval runs out of time, or is decided elsewhere."""
    question = asyncio.create_task(_prompt())
    try:
        while not (await asyncio.wait([question], timeout=_POLL_SECONDS))[0]:
            if not await _is_waiting(approval, kit):
                break
    finally:
        question.cancel()
        await asyncio.wait([question])
    if question.cancelled():
        display.say("It is no longer waiting.")
        return
    answer = question.result()
    if answer.lower() in ("y", "yes"):
        await _decide(approval, kit, True, None)
    elif answer.lower() in ("", "n", "no"):
        await _decide(approval, kit, False, None)
    else:
        await _decide(approval, kit, False, answer)


async def _prompt() -> str:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.input import create_input
    from prompt_toolkit.input.typeahead import clear_typeahead
    from prompt_toolkit.output import create_output

    keyboard = create_input()
    clear_typeahead(keyboard)
    session = PromptSession[str](
        input=keyboard, output=create_output(sys.stderr), interrupt_exception=_InterruptedError
    )
    try:
        return (await session.prompt_async("Run it? [y/N, or say why not] ", handle_sigint=False)).strip()
    except EOFError:
        return ""
    except _InterruptedError:
        signal.raise_signal(signal.SIGINT)
        return await asyncio.Future[str]()  # the signal cancels the turn, and so this question


async def _is_waiting(approval: Approval, kit: Kit) -> bool:
    return any(each.id == approval.id for each in await kit.approvals.pending())


async def _decide(approval: Approval, kit: Kit, approve: bool, reason: str | None) -> None:
    with suppress(NotFoundError, ConflictError):  # too late: the call's result will say what became of it
        await kit.approvals.decide(approval.id, approve, reason)
