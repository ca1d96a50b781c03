"""A try whose reply goes to the client as the provider sent it."""

from gateway.core.tokens import estimate_body
from gateway.dialects.reading import ended_too_soon
from gateway.dialects.sink import STREAM_HEADERS, Sink
from gateway.dialects.tap import Tap
from gateway.errors import UpstreamError
from gateway.records import ModelActivity
from gateway.upstream import Attempt, Request, UpstreamResponse
from gateway.upstream.attempt import Outcome


class Tapped(Attempt):
    def __init__(self, request: Request, tap: Tap, sink: Sink, *, asked_to_stream: bool = False) -> None:
        self.request = request
        self.tap = tap
        self.ending = b""
        """The last bytes of the reply. They wait until it has been stored and paid for."""
        self._sink = sink
        self._asked_to_stream = asked_to_stream

    def outcome(self) -> Outcome:
        tap = self.tap
        return Outcome(tap.id, tap.model, tap.usage, tap.receipt, tap.finished, failure=tap.failure)

    def has_output(self) -> bool:
        return self.reached_client

    def estimate(self) -> tuple[int, int] | None:
        tap = self.tap
        written = tap.written()
        if not tap.estimates or (tap.failure and not written):
            return None
        return self.prompt_tokens or estimate_body(self.request.body or b""), written

    async def _send(self, data: bytes) -> None:
        self.reached_client = True
        await self._sink.write(data)


class Relayed(Tapped):
    """A model's reply in standard mode."""

    async def read(self, response: UpstreamResponse, activity: ModelActivity) -> None:
        if response.is_stream(self._asked_to_stream):
            self._sink.begin(response.status, STREAM_HEADERS | response.headers)
            self.ending = await self._stream(response, activity)
        else:
            self._sink.begin(response.status, response.headers)
            self.ending = self.tap.feed_body(await response.read())

    async def _stream(self, response: UpstreamResponse, activity: ModelActivity) -> bytes:
        """Send the events as they come, and return those that end the reply."""
        tap = self.tap
        held = bytearray()
        while not tap.done:
            try:
                block = await response.next_lines()
            except UpstreamError:
                if not tap.finished:
                    raise
                block = b""
            passed = tap.feed(block)
            if not block:
                break
            if activity.first_output is None:
                activity.output_began()
            is_cut_off = not block.endswith((b"\n", b"\r"))
            if held or is_cut_off or tap.done or (tap.reply and tap.reply.finish_reason):
                held += passed
                response.check_size(len(held))
            elif passed:
                await self._send(passed)
        if not (tap.finished or tap.failure):  # SDKs would take it for a whole reply
            raise ended_too_soon()
        return bytes(held) + (await response.drain() if tap.done else b"")
