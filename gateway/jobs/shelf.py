"""Where jobs lie in the store. Each is a note, so any `Store` will do.

Those that are due soon are in one group, which every replica reads. The others are in groups by their time, which
nobody reads until then. So a job that is due tomorrow costs nothing today.
"""

import time

import msgspec
from msgspec import Raw, Struct, field

from gateway.store import Store
from gateway.session.records import FOR_EVER, new_uid

_SOON = "jobs:1:soon"
_CURSOR = "jobs:1:cursor"
_SLOT_SECONDS = 10
_SOON_SECONDS = 40  # more than two slots, so that no job goes into a slot that has been emptied already
_SLOTS_AT_ONCE = 1000
_SLOTS_UNRECORDED = 60  # an idle gateway need not write its cursor for each


class Job(Struct, frozen=True, kw_only=True):
    id: str = field(default_factory=new_uid)
    kind: str
    subject: str
    """Jobs with the same subject never run at once."""
    owner: str = ""
    """Owners get equal shares of the workers."""
    due: float = field(default_factory=time.time)
    body: Raw = Raw(b"null")


class Shelf:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._next_slot = 0

    async def put(self, job: Job) -> bool:
        """Whether it is due soon."""
        if not _is_soon(job):
            if await self._store.get_note(_CURSOR) is None:
                await self._store.put_note(_CURSOR, b"%d" % _slot(time.time()), FOR_EVER, only_new=True)
            await self._put(job, _later(_slot(job.due)))
        # Asked again, since its slot may have been emptied while this process stood still.
        return _is_soon(job) and await self._put(job, _SOON)

    async def has(self, job: Job) -> bool:
        return await self._store.get_note(_name(job, _SOON)) is not None

    async def remove(self, job: Job) -> None:
        await self._delete(job, _SOON)

    async def due_soon(self) -> list[Job]:
        await self._bring_forward()
        return await self._jobs_in(_SOON)

    async def _bring_forward(self) -> None:
        last = _slot(time.time()) + 1
        if self._next_slot > last or (cursor := await self._store.get_note(_CURSOR)) is None:
            return
        first = max(int(cursor), self._next_slot)
        end = min(last + 1, first + _SLOTS_AT_ONCE)
        for slot in range(first, end):
            for job in await self._jobs_in(_later(slot)):
                await self._put(job, _SOON)
                await self._delete(job, _later(slot))
        if end - int(cursor) >= _SLOTS_UNRECORDED:
            await self._store.put_note(_CURSOR, b"%d" % end, FOR_EVER)
        self._next_slot = end

    async def _put(self, job: Job, group: str) -> bool:
        return await self._store.put_note(_name(job, group), msgspec.json.encode(job), FOR_EVER, group=group)

    async def _delete(self, job: Job, group: str) -> None:
        await self._store.delete_from_group(_name(job, group), group)

    async def _jobs_in(self, group: str) -> list[Job]:
        return [msgspec.json.decode(note, type=Job) for note in (await self._store.notes(group)).values()]


def _is_soon(job: Job) -> bool:
    return job.due < time.time() + _SOON_SECONDS


def _slot(moment: float) -> int:
    return int(moment // _SLOT_SECONDS)


def _later(slot: int) -> str:
    return f"jobs:1:{slot}"


def _name(job: Job, group: str) -> str:
    return f"{group}:{job.id}"
