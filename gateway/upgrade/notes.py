"""What becomes of each kind of note. A note's name begins with its kind and, mostly, the version 1."""

import logging
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.api import cache_limits
from gateway.executor import Approval, credentials, untrusted, waits
from gateway.executor.calls import Wait
from gateway.identity import live_keys
from gateway.identity.budgets import SPEND_OF_KEYS
from gateway.jobs import Job, webhooks
from gateway.runs import conversations, repeats, responses
from gateway.session import layout
from gateway.store import Change
from gateway.store.users import digest_of
from gateway.upgrade import users
from gateway.upgrade.old import Note, OldData
from gateway.upgrade.runs import Runs
from gateway.upgrade.writer import Writer

log = logging.getLogger("toolway")

UNREAD = "unread-notes"
"""The owner of the notes that could not be converted. Nothing reads them, but they are not lost."""

_READ_WITH_ANOTHER = ("input", "run", "handover", "circumstances")
_NOT_NEEDED = ("bookmark", "check", "signed-in", "signed-out")
"""The dashboard takes no cookie of an earlier format."""
_OF_A_CALLER = ("reasoning", "summary", "result")
_OF_A_SESSION = {"metadata": conversations.METADATA, "untrusted": untrusted.FINDING}


class _Progress(Struct):
    side_effects: list[str] = []
    report: Any = None
    reply: repeats.SentReply | None = None


class _Handover(Struct):
    holder: str
    kept_for: str | None = None


class _Circumstances(Struct):
    messages: list[Any] = []
    session_uid: str | None = None


class _Job(Struct):
    id: str
    kind: str
    subject: str
    due: float
    owner: str = ""
    body: Raw = Raw(b"null")


async def copy_notes(old: OldData, writer: Writer, homes: Mapping[str, str]) -> None:
    names = sorted({name async for name in old.note_names()})
    notes = _Notes(old, Runs(old, writer.store, homes, names), homes)
    for name in names:
        if name.partition(":")[0] in _READ_WITH_ANOTHER + _NOT_NEEDED:
            continue
        note = await old.note(name)
        if note is None:
            continue
        try:
            changes = await notes.converted(note)
        except (ValueError, LookupError):  # one bad note must not keep the gateway from starting
            log.warning("The note %r could not be read. It is kept under %r.", name, UNREAD)
            changes = [note.copied(UNREAD, name)]
        await writer.add(*changes)


class _Notes:
    def __init__(self, old: OldData, runs: Runs, homes: Mapping[str, str]) -> None:
        self._old = old
        self._runs = runs
        self._homes = homes

    async def converted(self, note: Note) -> list[Change]:
        """What went with a session that has been deleted is left out."""
        match note.name.split(":", 2):
            case ["response", "1", _]:
                return await self._runs.response(note)
            case ["steps", "1", _]:
                return await self._runs.hidden_steps(note)
            case ["request", "1", digest]:
                return await self._claim(note, digest)
            case ["approval", "1", _]:
                return await self._wait(note)
            case ["jobs", "1", "cursor"]:
                return []
            case ["jobs", "1", _]:
                return _webhook(note)
            case ["credentials", "1", _]:
                owner, _, name = note.name.rpartition(":")
                return [Change(owner).put(f"{credentials.KIND}:{name}", note.value, due=credentials.LISTED)]
        owner, name = self._place_in_session(note) or _place_apart(note)
        return [note.copied(owner, name)] if owner else []

    def _place_in_session(self, note: Note) -> tuple[str, str] | None:
        """The owner and the name of a session's note whose value stays as it is. A deleted session is no owner."""
        home = self._homes.get(note.group or "", "")
        match note.name.split(":", 2):
            case ["usd", "1", rest] if rest.startswith("session:"):
                return self._homes.get(rest.removeprefix("session:"), ""), layout.SPEND
            case [kind, "1", uid] if kind in _OF_A_SESSION:
                return self._homes.get(uid, ""), _OF_A_SESSION[kind]
            case [kind, "1", rest] if kind in _OF_A_CALLER and note.group:
                return home, f"{kind}:{rest}"
            case ["decision", "1", approval_id]:  # a verdict has an answer's fields
                return home, waits.answer_name(approval_id)
        return None

    async def _claim(self, note: Note, digest: str) -> list[Change]:
        progress = msgspec.json.decode(note.value, type=_Progress)
        name = f"request:{digest}"
        home = self._homes.get(note.group) if note.group else name
        if home is None:
            return []
        claimant = repeats.Claimant(side_effects=progress.side_effects or await self._side_effect_begun(digest))
        outcome = repeats.ClaimOutcome(reply=progress.reply, report=progress.report)
        if progress.reply and claimant.side_effects == ["a background response"]:  # the reply is the queued response
            claimant.run_id = msgspec.json.decode(progress.reply.body)["id"]
            outcome.reply = None
        claim = Change(home).put(name, msgspec.json.encode(claimant), expires=note.expires)
        claim.put(repeats.outcome_name(name), msgspec.json.encode(outcome), expires=note.expires)
        # The request's fingerprint was made in another way, so it is left empty, which any request matches.
        changes = [Change(name).put(repeats.FINGERPRINT, b"", expires=note.expires), claim]
        if home == name and note.expires:
            changes.append(users.of_claim(home, note.expires))
        return changes

    async def _side_effect_begun(self, digest: str) -> list[str]:
        """Each holder of a claim wrote who came after it. One that was about to start a side effect wrote that."""
        holder = ""
        while note := await self._old.note(f"handover:1:{digest}:{holder}"):
            handover = msgspec.json.decode(note.value, type=_Handover)
            if handover.kept_for:
                return [handover.kept_for]
            holder = handover.holder
        return []

    async def _wait(self, note: Note) -> list[Change]:
        """Only a background run's is still heard. Any other call ended with its process."""
        approval = msgspec.json.decode(note.value, type=Approval)
        found = await self._old.note(f"circumstances:1:{approval.id}")
        if not (approval.response_id and found) or await self._old.note(f"decision:1:{approval.id}"):
            return []
        circumstances = msgspec.json.decode(found.value, type=_Circumstances)
        home = self._homes.get(circumstances.session_uid or "")
        asked_at = await self._runs.created_at(approval.response_id)  # the time of the question was not stored
        if home is None or asked_at is None:
            return []
        return waits.opening(Wait(approval, home, asked_at), circumstances.messages)


def _place_apart(note: Note) -> tuple[str, str]:
    """The owner and the name of any other note whose value stays as it is."""
    match note.name.split(":", 2):
        case ["keys", "1"]:
            return live_keys.OWNER, live_keys.KEYS
        case ["keys-stamp", "1"]:
            return live_keys.OWNER, live_keys.STAMP
        case ["cache-limit", "1", name]:
            return cache_limits.OWNER, name
        case ["usd" | "tokens", _, _]:
            return SPEND_OF_KEYS, note.name
        case [kind, "1", rest] if kind in _OF_A_CALLER:
            return f"caller:{rest.partition(':')[0]}", f"{kind}:{rest}"
        case ["item", "1", item_id]:
            return responses.item_home(item_id), responses.RESPONSE
    raise LookupError(note.name)


def _webhook(note: Note) -> list[Change]:
    """A run's jobs are made anew, from its state."""
    old = msgspec.json.decode(note.value, type=_Job)
    if old.kind != "webhook:1":
        return []
    home = f"webhook:{old.subject}"
    job = Job(
        home=home,
        kind=webhooks.KIND,
        subject=old.subject,
        party=old.owner,
        body=old.body,
        created_at=old.due,
        nonce=old.id,
    )
    change = Change(home)
    change.records.append(job.record(old.due))
    user = webhooks.user_in(job)
    return [users.of_owner(digest_of(*user), change), change] if user else [change]
