"""One open chat: the latest turns, and then each change to them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from time import monotonic

from gateway.api.request import ApiRequest
from gateway.api.webchat import history
from gateway.api.webchat.live import LiveTurn
from gateway.api.webchat.turns import ChatPage, ChatTurn, MoreText
from gateway.api.webchat.viewer import ChatViewer
from gateway.dialects import sse
from gateway.errors import GatewayError
from gateway.identity import Policy, Principal
from gateway.session import Session

_LONGEST_SECONDS = 600
"""Then the element connects again, which renews its links and checks a sign-in that has no key behind it."""
_LONGEST_SILENCE = 15
"""The element takes a connection for dead after three of these."""
_SHORTEST_PAUSE = 0.05
_LONGEST_PAUSE_IN_A_RUN = 0.4
_LONGEST_PAUSE = 1


class ChatStream:
    """It takes no place at the gate, since a tab may stay open all day."""

    def __init__(self, request: ApiRequest, owner: Principal, session_id: str) -> None:
        self._request = request
        self._services = request.services
        self._caller = Policy(request.principal, keyring=request.services.access.keyring)
        self._owner = owner
        self._session_id = session_id
        self._viewer: ChatViewer | None = None
        self._live: LiveTurn | None = None
        self._version: tuple[int, str | None] | None = None
        """The session's last entry and its running response, as of the last page."""
        self._page = ChatPage()

    async def first_page(self, before: int | None = None) -> ChatPage:
        """An empty one for a session that its first message is yet to make."""
        session = await self._find_session()
        if session is None:
            return self._page
        self._viewer = ChatViewer(self._request, self._owner, session)
        if before is not None:
            return await history.page_of(self._viewer, (await session.tape()).branch, before=before)
        return await self._read_page(self._viewer)

    async def add_files(self, page: ChatPage) -> None:
        if self._viewer and page.turns:
            await history.add_files(self._viewer, page.turns[-1])

    async def events(self, first: ChatPage) -> AsyncIterator[bytes]:
        """Any failure ends it. The element then connects again, and is told the cause."""
        limits = self._services.config.limits
        yield sse.event(first)
        last_news = last_write = monotonic()
        until = last_news + min(_LONGEST_SECONDS, limits.link_seconds / 2)
        with suppress(GatewayError):
            while monotonic() < until and not self._services.gate.closed:
                longest = _LONGEST_PAUSE_IN_A_RUN if self._live else _LONGEST_PAUSE
                await asyncio.sleep(min(max((monotonic() - last_news) / 10, _SHORTEST_PAUSE), longest))
                news = await self._news()
                if news:
                    last_news = last_write = monotonic()
                    yield sse.event(news)
                elif monotonic() - last_write > min(limits.keep_alive_seconds, _LONGEST_SILENCE):
                    last_write = monotonic()
                    yield sse.KEEP_ALIVE

    async def _news(self) -> ChatPage | MoreText | None:
        self._caller.check_credentials()
        viewer = self._viewer
        if viewer is None:
            page = await self.first_page()
            return page if page.chat else None
        await viewer.session.refresh()
        viewer.policy.check_credentials()
        record = viewer.session.record
        if self._live and self._live.feed.run_id == record.response_id:
            news = await self._live.catch_up()
            return ChatPage(record.uid, [news], has_earlier=True) if isinstance(news, ChatTurn) else news
        if self._version != (record.last_entry, record.response_id or None):
            return await self._read_page(viewer)
        return None

    async def _read_page(self, viewer: ChatViewer) -> ChatPage:
        """From the last turn that was sent, or from the one before where an edit has taken that away."""
        record = viewer.session.record
        self._version = record.last_entry, record.response_id or None
        tape = await viewer.session.tape()
        run = await self._services.engine.responses.load(record.response_id, "task") if record.response_id else None
        feed = self._services.runs.feed_of(run, self._request.principal) if run else None
        branch = tape.path_to(tape.message(run.record.question or 0)) if run and feed else list(tape.branch)
        since = self._page.turns[-1].id if self._page.turns else 0
        self._page = await history.page_of(viewer, branch, since=since)
        self._live = None
        if feed and self._page.turns:
            self._live = LiveTurn(viewer, feed, self._page.turns[-1])
            await self._live.catch_up()
        return self._page

    async def _find_session(self) -> Session | None:
        if self._owner.session:
            return await self._services.access.session(self._owner, self._session_id)
        return await self._services.sessions.get_session(self._session_id, key=self._owner.key.account)
