"""What the ledger needs of a database. Its SQL has `?` for each value, and is the same for every one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from gateway.errors import UnavailableError
from gateway.records.ledger.schema import VERSION


class Statement(NamedTuple):
    sql: str
    values: Sequence[Any] = ()


class Database(ABC):
    """It connects, and makes its tables, at first use. Where it is down or full, it raises `UnavailableError`."""

    name: str
    is_shared = False
    """Whether replicas on other machines can write to it too."""

    @abstractmethod
    async def read(self, sql: str, values: Sequence[Any] = ()) -> Sequence[Any]: ...

    @abstractmethod
    async def write(self, statements: Sequence[Statement], *, erases: bool = False) -> int:
        """Run them in one transaction. Once that is on disk, return the number of rows that they changed.

        After a write that `erases`, no file of ours has the text that it or earlier ones took out.
        """

    @abstractmethod
    async def close(self) -> None: ...

    async def scrub(self) -> None:  # noqa: B027
        """As a `Store`'s."""

    async def finish_scrubbing(self) -> None:  # noqa: B027
        """As a `Store`'s."""

    def through(self, index: str) -> str:
        """What to put after a table's name so that a query uses this index, if the database has to be told."""
        return ""


class NoDatabase(Database):
    name = "Off"

    async def read(self, sql: str, values: Sequence[Any] = ()) -> Sequence[Any]:
        raise UnavailableError("The ledger is off (ledger.enabled).", headers={"x-should-retry": "false"})

    async def write(self, statements: Sequence[Statement], *, erases: bool = False) -> int:
        return 0

    async def close(self) -> None:
        pass


def placeholders(count: int) -> str:
    return ", ".join("?" * count)


def unavailable(cause: object) -> UnavailableError:
    return UnavailableError(f"The ledger is unavailable: {str(cause).rstrip('.') or type(cause).__name__}.")


def check_version(version: int) -> None:
    if version > VERSION:
        raise unavailable(f"it has format version {version}, and this Toolway reads up to {VERSION}. Upgrade Toolway")
