"""Making runs of what earlier formats had instead: stored responses, hidden steps, and plans with their journals."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from gateway.core.ask import Ask
from gateway.core.calls import Call
from gateway.core.tokens import Usage
from gateway.dialects.responses import ids
from gateway.jobs import Job
from gateway.jobs.queue import AT_ONCE, RUN
from gateway.runs import records
from gateway.runs.events import Ended, EventBatch, LogEvent, Paused, Replied, Started, Stepped
from gateway.runs.following import final_response
from gateway.runs.records import RunRecord, part_name
from gateway.runs.task import Task
from gateway.runs.worker import CANCEL
from gateway.session import SessionRecord, layout, values
from gateway.store import Change, Store
from gateway.store.users import digest_of
from gateway.turn.turn import Position
from gateway.upgrade import users
from gateway.upgrade.old import Note, OldData

_NULL = Raw(b"null")
_OUTCOMES: dict[str | None, Literal["answered", "failed", "cancelled"]] = {"failed": "failed", "cancelled": "cancelled"}


class _Response(Struct):
    id: str
    key: str
    body: Raw = _NULL
    session_uid: str | None = None
    has_own_tape: bool = False
    place: Position | None = None
    upstream: str | None = None
    previous: str | None = None


class _Status(Struct):
    status: str | None = None


class _Placed(Struct):
    """What is wanted of a plan besides its task, and of a journal's end besides its event."""

    place: Position | None = None


class _Checkpoint(Struct):
    """It was written after the model's message was taped, with the calls, and again after their results, with none."""

    place: Position
    calls: list[Call] = []
    usage: Usage = {}


class _Paused(Struct):
    is_parked: bool = False


class Runs:
    def __init__(self, old: OldData, store: Store, homes: Mapping[str, str], note_names: Sequence[str]) -> None:
        self._old = old
        self._store = store
        self._homes = homes
        self._steps: dict[str, str] = {}
        """The names of the notes of hidden steps, by the ids of their runs."""
        self._results: defaultdict[str, list[str]] = defaultdict(list)
        """The names of the notes of long results, by their callers."""
        for name in note_names:
            match name.split(":"):
                case ["steps", "1", _, turn_id]:
                    self._steps[ids.of_response(turn_id)] = name
                case ["result", "1", caller, _]:
                    self._results[caller].append(name)

    async def created_at(self, response_id: str) -> float | None:
        plan = await self._old.note(f"run:1:{response_id}:plan")
        return _task_of(plan).facts.created_at if plan else None

    async def hidden_steps(self, note: Note) -> list[Change]:
        """Those of a stored response are copied with it."""
        _, _, caller, turn_id = note.name.split(":")
        run = RunRecord(id=ids.of_response(turn_id), key="", caller=caller, outcome="answered", expires_at=note.expires)
        home = self._homes.get(note.group) if note.group else records.own_home(run.id)
        if home is None or await self._old.note(f"response:1:{run.id}"):
            return []
        if not note.group:
            run.folder = _folder_of(caller)
        changes = _with_record(note.copied(home, part_name(run.id, "steps")), run)
        return changes if note.group else [users.of_owner(caller, changes[-1]), *changes]

    async def response(self, note: Note) -> list[Change]:
        """Who asked is known only of a background run, or of one with hidden steps. Nothing needs it of the others."""
        stored = msgspec.json.decode(note.value, type=_Response)
        run = RunRecord(id=stored.id, key=stored.key, caller="", is_response=True, expires_at=note.expires)
        run.parent = stored.previous
        run.position = stored.place
        run.upstream = stored.upstream
        run.is_relayed = stored.session_uid is None
        run.is_on_chain = stored.has_own_tape or run.is_relayed
        session: SessionRecord | None
        if stored.session_uid is None:
            session = _chain_of_relayed(run)
            change = layout.put_whole(Change(layout.home_of(session.key, session.session_id)), session)
        elif stored.session_uid in self._homes:
            change = Change(self._homes[stored.session_uid])
            session = await layout.load(self._store, change.owner)
        else:
            return []
        body = None if stored.body == _NULL else bytes(stored.body)
        plan = await self._old.note(f"run:1:{run.id}:plan")
        if plan:
            body = await self._add_background(change, run, plan, body)
        elif body is None and not run.is_relayed:  # its process died while it was being taken in
            return []
        if body:
            run.outcome = _OUTCOMES.get(msgspec.json.decode(body, type=_Status).status, "answered")
            change.put(part_name(run.id, "response"), body, expires=run.expires_at)
        if given := await self._old.note(f"input:1:{run.id[:200]}"):
            change.put(part_name(run.id, "input"), b'{"items":%s}' % given.value, expires=run.expires_at)
        if run.id in self._steps and (steps := await self._old.note(self._steps[run.id])):
            run.caller = steps.name.split(":")[2]
            change.put(part_name(run.id, "steps"), steps.value, expires=steps.expires)
        if stored.has_own_tape:
            _record_place(run)
        if not (session and run.is_on_chain):
            return _with_record(change, run)
        task = _task_of(plan) if plan else None
        user = (task and (task.request_user or task.asked_by.user or task.ask.user)) or users.named_in(body)
        links = users.of_chain(session, user, run.caller, is_listed=not run.is_relayed)
        if not (links or run.caller):
            links = await users.of_unnamed_chain(self._store, session, run, body)
        return [*links, *_with_record(change, run)]

    async def _add_background(self, change: Change, run: RunRecord, plan: Note, body: bytes | None) -> bytes | None:
        """Returns the response, if the run has ended."""
        session = await layout.load(self._store, change.owner)
        assert session
        task = _task_of(plan)
        start = msgspec.json.decode(plan.value, type=_Placed).place or Position()
        run.is_background = True
        run.revision = 1
        run.question = start.entry_id
        run.position = start
        run.caller = _caller_of(task, run, session)
        change.put(part_name(run.id, "task"), msgspec.json.encode(task))
        events: list[LogEvent] = []
        model = task.model
        for batch in await _journal(self._old, run.id):
            batch.encoded = await self._as_events(batch, run, task, session)
            events += batch.events()
            model = batch.model
            change.put(records.batch_name(run.id, run.batches), msgspec.json.encode(batch))
            run.batches += 1
        run.side_effects = list(dict.fromkeys(event.tool_name for event in events if isinstance(event, Started)))
        if not (events and isinstance(events[-1], Ended)):
            await self._add_unfinished(change, run, task)
            return None
        if body is None:  # its process died between its end and storing its response
            body, _ = final_response(task, events[:-1], events[-1], model)
            run.expires_at = events[-1].at + session.ttl if session.ttl else None
        if run.expires_at:
            _add_job(change, RUN, run, task, run.expires_at)
        return body

    async def _add_unfinished(self, change: Change, run: RunRecord, task: Task) -> None:
        """Its job is due at once. If it waits for a person, its worker finds that, and puts the job off."""
        run.expires_at = None
        change.put(layout.HOLDS + run.id, b"")
        _add_job(change, RUN, run, task)
        if await self._old.note(f"run:1:{run.id}:cancel"):
            _add_job(change, CANCEL, run, task)
        if run.is_on_chain:  # which is where it will look for the rest of a long result
            for name in self._results[run.caller]:
                note = await self._old.note(name)
                if note and not note.group:
                    change.put(name.replace(":1:", ":", 1), note.value, expires=note.expires)

    async def _as_events(
        self, batch: EventBatch, run: RunRecord, task: Task, session: SessionRecord
    ) -> list[tuple[str, Raw]]:
        """It moves the run's position as it goes."""
        encoded = []
        for kind, raw in batch.encoded:
            if kind == "checkpoint":
                checkpoint = msgspec.json.decode(raw, type=_Checkpoint)
                run.position = checkpoint.place
                event = await self._reply_at(checkpoint, task, session) if checkpoint.calls else Stepped()
                encoded.append(_encoded(event))
            elif kind == "paused":
                encoded.append(_encoded(Paused(is_waiting=msgspec.json.decode(raw, type=_Paused).is_parked)))
            elif kind == "ended":
                run.position = msgspec.json.decode(raw, type=_Placed).place
                encoded.append((kind, raw))
            elif kind != "closed":
                encoded.append((kind, raw))
        return encoded

    async def _reply_at(self, checkpoint: _Checkpoint, task: Task, session: SessionRecord) -> Replied:
        home = layout.home_of(session.key, session.session_id)
        row = await self._store.value(home, layout.entry_name(session, checkpoint.place.entry_id or 0))
        entry = values.unpack(row) if row else None
        clients_tools = _names_of_tools(task.ask)
        return Replied(
            message=(entry and entry.message) or {"role": "assistant"},
            calls=checkpoint.calls,
            clients_calls=[call.id for call in checkpoint.calls if call.name in clients_tools],
            upstream=entry.upstream if entry else None,
            usage=checkpoint.usage,
        )


async def is_unfinished(old: OldData, response_id: str) -> bool:
    if not await old.note(f"run:1:{response_id}:plan"):
        return False
    return all(kind != "ended" for batch in await _journal(old, response_id) for kind, _ in batch.encoded)


async def _journal(old: OldData, response_id: str) -> list[EventBatch]:
    batches: list[EventBatch] = []
    while note := await old.note(f"run:1:{response_id}:{len(batches)}"):
        batches.append(msgspec.json.decode(note.value, type=EventBatch))
    return batches


def _with_record(change: Change, run: RunRecord) -> list[Change]:
    """The change of its home, and the one that leads there."""
    expires = None if run.is_background else run.expires_at
    change.put(records.run_name(run.id), msgspec.json.encode(run), expires=expires)
    own_home = records.own_home(run.id)
    if change.owner == own_home:
        return [change]
    return [Change(own_home).put(records.HOME, change.owner.encode(), expires=run.expires_at), change]


def _chain_of_relayed(run: RunRecord) -> SessionRecord:
    """It had no session. Now it lives in one that is not listed, and that lasts as long as it does."""
    uid = hashlib.sha256(run.id.encode()).hexdigest()[:24]
    session = SessionRecord(key=run.key, session_id=ids.of_response(uid), uid=uid)
    if run.expires_at:
        session.ttl = max(run.expires_at - time.time(), 1)
    return session


def _add_job(change: Change, kind: str, run: RunRecord, task: Task, due: float = AT_ONCE) -> None:
    created_at = task.facts.created_at
    job = Job(home=change.owner, kind=kind, subject=run.id, party=run.key, created_at=created_at, nonce=kind + run.id)
    change.records.append(job.record(due))


def _task_of(plan: Note) -> Task:
    """A plan had the fields of its principal among its own."""
    fields = msgspec.json.decode(plan.value, type=dict[str, msgspec.Raw])
    fields["asked_by"] = msgspec.Raw(plan.value)
    task = msgspec.json.decode(msgspec.json.encode(fields), type=Task)
    task.is_agent = task.ask.model != task.model
    return task


def _caller_of(task: Task, run: RunRecord, session: SessionRecord) -> str:
    """As `Policy.owner` named it."""
    if task.asked_by.token_hash:
        return session.uid
    return digest_of(run.key, session.user or task.asked_by.user or task.ask.user or None)


def _folder_of(caller: str) -> str:
    return f"callers/{caller}"


def _record_place(run: RunRecord) -> None:
    """A chain with no user worked in its key's folder. Nothing tells which files there are its own, so it stays."""
    without_user = digest_of(run.key, None)
    if run.caller in ("", without_user):
        run.folder = _folder_of(without_user)


def _names_of_tools(ask: Ask) -> set[str]:
    tools: list[Any] = ask.get("tools") or []
    return {tool[tool["type"]]["name"] for tool in tools if tool.get("type") in ("function", "custom")}


def _encoded(event: LogEvent) -> tuple[str, Raw]:
    return event.kind, Raw(msgspec.json.encode(event))
