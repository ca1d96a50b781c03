"""OpenAI's other paths, such as `embeddings`, relayed as they are."""

from collections.abc import Mapping
from dataclasses import dataclass

from gateway.common.patterns import matches
from gateway.dialects import CHAT, DIALECTS
from gateway.dialects.costs import Receipt
from gateway.dialects.sink import STREAM_HEADERS, Sink
from gateway.dialects.tap import Tap
from gateway.identity import Bill
from gateway.records import ModelActivity
from gateway.relay.relayed import Tapped
from gateway.upstream import ModelCall, UpstreamResponse, Upstreams
from gateway.upstream.attempt import Outcome

_FORWARDED_HEADERS = ("content-type", "accept", "openai-beta", "anthropic-version", "anthropic-beta")
_STATELESS = ["embeddings", "moderations", "completions", "audio/*", "images/generations"]
_COUNTING = ("responses/input_tokens", "messages/count_tokens")
_CHARGED_BY_TOKENS = ["embeddings", "completions", *(dialect.path for dialect in DIALECTS.values())]


@dataclass(frozen=True, kw_only=True)
class Passthrough:
    method: str
    path: str
    query: str
    headers: Mapping[str, str]
    body: bytes
    model: str | None = None
    upstream: str | None = None
    """The one that has what the path names, where that is known."""

    async def run(self, upstreams: Upstreams, bill: Bill, deadline: float, sink: Sink) -> None:
        stateless = matches(_STATELESS, self.path)
        call = upstreams.call_other_path(self.model, deadline, bill, stateless=stateless, at=self.upstream)
        try:
            answered = await call.run(lambda: self._prepare(call, sink))
        finally:
            await bill.settle()
        await sink.end(answered.ending)

    async def _prepare(self, call: ModelCall, sink: Sink) -> "_Passed":
        headers = {name: self.headers[name] for name in _FORWARDED_HEADERS if name in self.headers}
        request = call.upstream.request_for_path(self.method, self.path, self.query, headers, self.body)
        dialect = next((each for each in DIALECTS.values() if self.path.startswith(each.path)), CHAT)
        estimates = self.method == "POST" and self.path in _CHARGED_BY_TOKENS
        tap = Tap(dialect, call.upstream.secrets.redact_bytes, estimates=estimates)
        passed = _Passed(request, tap, sink)
        # One with no body only reads, cancels or deletes what was paid for before.
        passed.only_reads = self.method == "GET" or (not self.body and self.path.startswith("responses/"))
        passed.is_free = not self.body or self.path in _COUNTING
        return passed


class _Passed(Tapped):
    """JSON, events, or bytes such as a sound."""

    only_reads = False

    def outcome(self) -> Outcome:
        """A stored response tells its usage each time that it is read, and was paid for once."""
        outcome = super().outcome()
        if self.only_reads:
            outcome.usage = None
            outcome.receipt = Receipt()
        return outcome

    async def read(self, response: UpstreamResponse, activity: ModelActivity) -> None:
        streamed = response.is_stream(asked=False)
        self._sink.begin(response.status, STREAM_HEADERS | response.headers if streamed else response.headers)
        if "json" in response.headers.get("content-type", ""):
            self.ending = self.tap.feed_body(await response.read())
            return
        while data := await (response.next_lines() if streamed else response.next_bytes()):
            if activity.first_output is None:
                activity.output_began()
            await self._send(self.tap.feed(data) if streamed else data)
