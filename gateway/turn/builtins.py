"""`read_result`, the tool that pages through a long result."""

from gateway.common.heavy import HEAVY_BYTES, off_loop_if_heavy
from gateway.core.calls import mint_id
from gateway.errors import UnavailableError
from gateway.executor import pages
from gateway.toolspec import Tool, ToolError
from gateway.turn.notes import Notes

_NOTE = "result"
_KEPT_SECONDS = 3600
_KEPT_CHARS = 8_000_000


async def keep_result(notes: Notes, text: str) -> str | None:
    """Keep a long result for `read_result`, and return its id."""
    result_id = mint_id()
    kept = await off_loop_if_heavy(text, lambda: text[:_KEPT_CHARS].encode(), HEAVY_BYTES)
    try:
        await notes.put(_NOTE, result_id, kept, _KEPT_SECONDS)
    except UnavailableError:
        return None
    return result_id


class ReadResult(Tool):
    name = pages.READ_RESULT
    description = "Read more of a cut result."
    parameters = {
        "type": "object",
        "properties": {"result_id": {"type": "string", "maxLength": 20}, "offset": {"type": "integer", "minimum": 0}},
        "required": ["result_id", "offset"],
        "additionalProperties": False,
    }
    side_effects = False

    def __init__(self, notes: Notes, page_size: pages.PageSize) -> None:
        self._notes = notes
        self._page_size = page_size

    async def execute(self, result_id: str, offset: int) -> str:
        [note] = await self._notes.get(_NOTE, result_id)
        if note is None:
            raise ToolError(f"There is no result {result_id!r}. It may have expired; call its tool again.")
        text = note.decode()
        if offset >= len(text):
            raise ToolError(f"{len(text)} characters of this result were kept, so offset {offset} is past its end.")
        return pages.page(text, int(offset), result_id, self._page_size)
