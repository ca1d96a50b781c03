"""One call while it runs: what it has asked of the gateway, and so what must be done with its result."""

import base64
import copy
import html
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import quote, quote_plus

from gateway import private
from gateway.cache import ToolCallCache
from gateway.common.redaction import Secrets
from gateway.core.calls import Call, mint_id
from gateway.errors import GatewayError, GoneError
from gateway.executor.calls import DISMISSED, Answer, CallReport, CallSite, CodeSite, Question, ToolCall
from gateway.executor.clock import Clock
from gateway.executor.credentials import Credentials
from gateway.executor.sign_ins import SignIns
from gateway.executor.waits import Waits
from gateway.formatters import SignInLink
from gateway.session.records import Untrusted
from gateway.session.session import Session
from gateway.toolspec import Elicitation, Host, ToolContext, ToolError, ToolResult, UserAnswer, Vault

_MOST_PROGRESS_EVENTS = 1000


class RunningCall(Host):
    def __init__(
        self,
        site: CallSite,
        call_id: str,
        secrets: Secrets,
        credentials: Credentials | None,
        execute: Callable[[CallSite, Call], Awaitable[CallReport]],
        waits: Waits,
        cache: ToolCallCache,
        sign_ins: SignIns | None = None,
    ) -> None:
        self.site = site
        self.clock = Clock()
        self.asked_for_credential = False
        self.is_one_off = False
        """It has called other tools or asked its user, and a cached result would skip that."""
        self.sign_in: list[SignInLink] = []
        self.was_prefetched = False
        self.age = 0.0
        """Seconds since the cache stored its result."""
        self.untrusted: Untrusted | None = None
        self.failure: GatewayError | None = None
        """A store failed under one of its own calls. That fails the turn, as it does under any other call."""
        self._call_id = call_id
        self._told = 0
        self._gateways_secrets = secrets
        self._users_secrets = Secrets()
        self._credentials = credentials
        self._execute = execute
        self._waits = waits
        self._cache = cache
        self._sign_ins = sign_ins

    @property
    def ctx(self) -> ToolContext:
        policy = self.site.policy
        return ToolContext(
            key=policy.principal.key.name,
            user=policy.user,
            session_id=policy.session.session_id if policy.session else None,
            context=policy.context,
            call_id=self._call_id,
            workspace=policy.workspace,
            messages=self.site.messages,
            max_chars=self.site.page_size.chars,
            host=self,
            may_search=policy.may_search,
        )

    @property
    def secrets(self) -> Secrets:
        """The gateway's, and the user's credentials that it has been given so far."""
        return self._gateways_secrets.joined(self._users_secrets)

    async def credential(self, name: str) -> str:
        self.asked_for_credential = True
        if self._credentials is None:
            return await super().credential(name)
        value = await self._credentials.get(self.site.policy.principal.key.keeper, self.site.policy.user, name)
        self.hide(value)
        return value

    def hide(self, secret: str) -> None:
        self._users_secrets.add([secret], shortest=1)
        self._users_secrets.add(_echoes_of(secret))

    def vault(self) -> Vault | None:
        self.asked_for_credential = True
        policy = self.site.policy
        if not (self._credentials and policy.user):
            return None
        return self._credentials.vault(policy.principal.key.keeper, policy.user)

    async def sign_in_first(self, server: str, challenge: str | None) -> ToolError:
        policy = self.site.policy
        if self.site.is_ahead or not (self._sign_ins and policy.user):
            return await super().sign_in_first(server, challenge)
        self.sign_in.append(await self._sign_ins.link(policy, policy.user, server, challenge))
        return ToolError(
            f"The user must sign in to {server} first, so nothing was run. "
            "Their application has been given a link. Ask them to follow it, and then to try again."
        )

    def keep_place(self) -> None:
        place = self.site.policy.place
        if place.kind == "conversation":  # which is forgotten if its folder is empty
            private.make_folder(place.folder / "mcp")

    def place_check(self) -> Callable[[], Awaitable[bool]] | None:
        session = self.site.policy.place.session
        if session is None:
            return None
        return partial(_is_deleted, session)

    def masked(self, text: str) -> str:
        return self.secrets.redact(text)

    async def progress(self, text: str, done: float | None = None, total: float | None = None) -> None:
        self._told += 1
        if self._told <= _MOST_PROGRESS_EVENTS:
            self.site.measured_progress(self._call_id, self.masked(str(text)), done, total)

    async def invalidate(self, tag: str) -> None:
        await self._cache.invalidate(str(tag))

    async def credentials_version(self) -> str:
        policy = self.site.policy
        if not (self._credentials and policy.user):
            return ""
        return await self._credentials.version(policy.principal.key.keeper, policy.user)

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        self.is_one_off = True
        try:
            await self.site.starting(self._call_id, is_repeatable=False)
            site = CodeSite(self.site, self._waiting_for_a_person)
            report = await self._execute(site, Call(mint_id(), name, "", arguments))
        except GatewayError as error:
            self.failure = error
            return ToolResult(error=error.message)
        self.untrusted = self.untrusted or report.untrusted
        self.sign_in += report.sign_in
        return report.result

    async def elicit(self, question: Elicitation) -> UserAnswer:
        self.is_one_off = True
        if self.site.is_ahead:
            return await super().elicit(question)
        asked = Question(
            "input",
            message=self.masked(question.message),
            requested_schema=self.secrets.redact_data(question.schema),
            url=question.url and self.masked(question.url),
            server=question.server,
            label=question.label and self.masked(question.label),
        )
        try:
            answer = await self.ask_user(question.tool_name, asked)
        except ToolError:
            return await super().elicit(question)
        if answer.approve:
            return UserAnswer("accept", answer.content)
        if answer.decided_by is None or answer.reason == DISMISSED:
            return UserAnswer("cancel")
        return UserAnswer("decline")

    async def ask_user(self, tool_name: str, question: Question) -> Answer:
        """The call waits in place, with its clock stopped. Raises `ToolError` where the user cannot be reached."""
        site = CodeSite(self.site, self._waiting_for_a_person)
        answer = await self._waits.ask(site, ToolCall(tool_name, {}, self.ctx), question, site.awaiting_approval)
        assert answer, "a call that is running waits in place"
        site.decided(self._call_id, question.kind, answer)
        return answer

    @contextmanager
    def _waiting_for_a_person(self) -> Iterator[None]:
        """It does, or one of its calls. So then does any call that made this one."""
        if self.before_waiting:
            self.before_waiting()
        with self.site.waiting_for_a_person(), self.clock.stopped():
            yield


async def _is_deleted(session: Session) -> bool:
    try:
        await copy.copy(session).refresh()  # a turn may be using the original
    except GoneError:
        return True
    return False


def _echoes_of(credential: str) -> list[str]:
    """As another system may send it back: less a scheme such as `Bearer`, or in a URL, a page, JSON or base64."""
    return [
        form
        for value in {credential, credential.split()[-1]}
        for form in (
            value,
            quote(value),
            quote(value, safe=""),
            quote_plus(value),
            html.escape(value),
            json.dumps(value)[1:-1],
            base64.b64encode(value.encode()).decode(),
        )
    ]
