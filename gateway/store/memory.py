"""A store that lasts as long as the process."""

import heapq
import time
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict

from gateway.store.base import Change, Record, Store


class MemoryStore(Store):
    def __init__(self) -> None:
        super().__init__()
        self._records: dict[tuple[str, str], Record] = {}
        self._names: dict[str, list[str]] = {}
        """Each owner's, in order."""
        self._with_due: defaultdict[str, dict[tuple[str, str], float]] = defaultdict(dict)
        """For each kind, when its records are due."""

    async def get(self, owner: str, *names: str) -> list[bytes | None]:
        return [self._value(owner, name) for name in names]

    async def scan(self, owner: str, prefix: str, after: str = "", limit: int = 1000) -> list[Record]:
        names = self._names.get(owner, [])
        found: list[Record] = []
        for index in range(max(bisect_left(names, prefix), bisect_right(names, after)), len(names)):
            if len(found) == limit or not names[index].startswith(prefix):
                break
            record = self._records[owner, names[index]]
            if _is_alive(record):
                found.append(record)
        return found

    async def commit(self, *changes: Change) -> bool:
        for change in changes:
            owner = change.owner
            if any(self._value(owner, name) != value for name, value in change.expected.items()):
                return False
            dropped = self._names.get(owner, [])[::-1] if change.drops_all else []
            for name in dropped + change.deleted:
                self._delete(owner, name)
            for record in change.records:
                self._put(record)
        return True

    async def due(self, kind: str, until: float, limit: int = 1000) -> list[Record]:
        ready = ((due, address) for address, due in self._with_due[kind].items() if due <= until)
        living = (each for each in ready if _is_alive(self._records[each[1]]))
        return [self._records[address] for _, address in heapq.nsmallest(limit, living)]

    async def sweep(self) -> None:
        now = self.clock.now()
        for record in list(self._records.values()):
            if record.expires is not None and record.expires <= now:
                self._delete(record.owner, record.name)

    def _value(self, owner: str, name: str) -> bytes | None:
        record = self._records.get((owner, name))
        return record.value if record and _is_alive(record) else None

    def _put(self, record: Record) -> None:
        address = record.owner, record.name
        self._delete(*address)
        self._records[address] = record
        insort(self._names.setdefault(record.owner, []), record.name)
        if record.due is not None:
            self._with_due[record.kind][address] = record.due

    def _delete(self, owner: str, name: str) -> None:
        record = self._records.pop((owner, name), None)
        if record is None:
            return
        if record.due is not None:
            del self._with_due[record.kind][owner, name]
        names = self._names[owner]
        del names[bisect_left(names, name)]
        if not names:
            del self._names[owner]


def _is_alive(record: Record) -> bool:
    return record.expires is None or record.expires > time.time()
