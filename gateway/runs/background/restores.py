"""A store that has been put back from a backup has forgotten what its unfinished turns did afterwards.

So none of them may go on. Each restore leaves a new mark in the store, and a plan has the mark that it was made under.
"""

from gateway.errors import GatewayError
from gateway.session import Store
from gateway.session.records import FOR_EVER, new_uid

_MARK = "restore:1"


async def mark(store: Store) -> None:
    await store.put_note(_MARK, new_uid().encode(), FOR_EVER)


async def latest(store: Store) -> str:
    note = await store.get_note(_MARK)
    return note.decode() if note else ""


def failure() -> GatewayError:
    return GatewayError(
        "The response was unfinished in a backup that has been restored. It may have gone on after the backup was "
        "made, so check what it did before you ask again.",
        code="restored_from_backup",
    )
