"""Streaming a background response, which goes on whether or not anybody is listening."""

from gateway.api.exchange import Exchange
from gateway.dialects import sse
from gateway.dialects.responses.background import broken_off
from gateway.dialects.sink import STREAM_HEADERS
from gateway.runs.following import Feed, render
from gateway.runs.gate import Gate


async def follow(exchange: Exchange, feed: Feed, gate: Gate, after: int = -1) -> None:
    """Send the events whose numbers are above `after`."""
    exchange.has_time_limit = False
    exchange.keep_alive = lambda: exchange.write(sse.KEEP_ALIVE)  # a comment, since an event would need a number
    exchange.explain = None
    exchange.last_event = broken_off
    writer = feed.writer(stream=True, after=after)
    exchange.begin(200, STREAM_HEADERS)
    await exchange.write(writer.queue())
    async for news, model in feed.to_the_end(gate):
        if data := render(writer, news, model):
            await exchange.write(data)
    await exchange.end(b"")
