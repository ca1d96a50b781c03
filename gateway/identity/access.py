"""From a request's credentials to what it may reach."""

import hmac
from collections.abc import Mapping

from gateway.config import KeySettings
from gateway.core.ask import first_user
from gateway.core.options import GatewayOptions
from gateway.errors import AuthenticationError, BadRequestError, ForbiddenError, NotFoundError
from gateway.identity.bill import Bill
from gateway.identity.earlier_spend import ConfiguredBudgets, SpendSince
from gateway.identity.keys import (
    KEY_PREFIX,
    LOCAL_KEY,
    TOKEN_PREFIX,
    Keyring,
    new_token,
    token_address,
    token_hash,
)
from gateway.identity.live_keys import LiveKeys
from gateway.identity.meter import Meter
from gateway.identity.policy import Policy, current_policy
from gateway.identity.principal import Principal
from gateway.records.activities import current_request
from gateway.session import Session, SessionManager
from gateway.store import Store, User


class Access:
    def __init__(
        self, keyring: Keyring, sessions: SessionManager, meter: Meter, store: Store, spend_since: SpendSince
    ) -> None:
        self.keyring = keyring
        self.meter = meter
        self.live_keys = LiveKeys(store, keyring)
        self.configured_budgets = ConfiguredBudgets(keyring, meter, spend_since)
        self._sessions = sessions

    async def authenticate(self, headers: Mapping[str, str], *, may_count_later: bool = False) -> Principal:
        """Find who asks, and count the request against its key. Header names are in lower case.

        With `may_count_later`, a relay's `Bill` may count it as it holds the budgets, which saves a trip to Redis.
        Call `count` before any other work for the request, and at its end.
        """
        secret = _secret_in(headers)
        key = self.keyring.find(secret) or await self.find_key(secret)
        if key is None and secret.startswith(TOKEN_PREFIX):
            principal = await self._token_holder(secret)
        elif key or self.keyring.open:
            principal = Principal(key or LOCAL_KEY, first_user(headers.get("x-user-id")))
        else:
            problem = "The API key is not valid." if secret else "An API key is needed, as `Authorization: Bearer KEY`."
            raise AuthenticationError(problem, headers={"www-authenticate": "Bearer"})
        if request := current_request.get():  # now, so that a refusal is counted under its key
            request.key = principal.key.name
            request.user = principal.user
        if may_count_later and self.meter.gains_by_counting_later(principal.key):
            principal.is_counted = False
        else:
            await self.meter.count_request(principal.key)
        return principal

    async def count(self, principal: Principal) -> None:
        """Count its request against its key's rate, unless that has been done."""
        if not principal.is_counted:
            principal.is_counted = True
            await self.meter.count_request(principal.key)

    async def find_key(self, secret: str) -> KeySettings | None:
        """A key that was made on another replica a moment ago works too. Until the live keys have been read once, it
        is not even known whether the gateway is open, so this fails while the store is away."""
        key = self.keyring.find(secret)
        if key is None and (secret.startswith(KEY_PREFIX) or not self.live_keys.has_loaded):
            await self.live_keys.refresh()
            key = self.keyring.find(secret)
        return key

    async def policy(self, principal: Principal, options: GatewayOptions, user: str | None = None) -> Policy:
        """Get or create the session that the request names. `user` is the body's, the last in line."""
        await self.configured_budgets.wait()
        session = principal.session
        context = options.context
        user = first_user(principal.user, user)
        if session:
            _check_own(session, options.session_id)
            user = first_user(session.record.user)
            context = session.record.context
        elif options.session_id is not None:
            session = await self._sessions.get_or_create_session(options.session_id, key=principal.key.name, by=user)
            user = first_user(session.record.user, user)
            if context is None:
                context = session.record.context
        if request := current_request.get():
            request.user = user
            request.session_id = session.session_id if session else None
        policy = Policy(principal, session, user, context, self._sessions.workspaces, self.keyring, self.meter)
        if user:
            policy.person = User(self._sessions.store, principal.key.name, user)
            if session:
                session.writer = policy.person
        policy.narrow(options.tools, options.collections)
        current_policy.set(policy)
        return policy

    def bill(self, policy: Policy) -> Bill:
        return Bill(policy, self.meter)

    def key_name(self, principal: Principal, asked: str | None) -> str:
        """Whose sessions a request is about: only an admin may ask for another key's."""
        if asked is None or asked == principal.key.name:
            return principal.key.name
        principal.require_admin()
        return asked

    async def session(self, principal: Principal, session_id: str, key: str | None = None) -> Session:
        """An existing session that the caller may reach."""
        key = self.key_name(principal, key)
        if principal.session:
            _check_own(principal.session, session_id)
            return principal.session
        return await self._sessions.require_session(session_id, key=key)

    def require_known_key(self, name: str) -> None:
        if self.keyring.named(name) is None:
            raise NotFoundError(f"There is no key named {name[:128]!r}.", param="key")

    async def issue_token(self, session: Session) -> str:
        """Make the session's token, in place of any earlier one. Only its hash is stored."""
        name = session.record.key
        self.require_known_key(name)
        token = new_token(name, session.session_id)
        hashed = token_hash(self.keyring.named(name) or LOCAL_KEY, token)
        await session.update(lambda _: {"token_hash": hashed})
        return token

    async def _token_holder(self, token: str) -> Principal:
        address = token_address(token)
        if address and (versions := self.keyring.versions(address[0])):
            try:
                session = await self._sessions.get_session(address[1], key=address[0])
            except BadRequestError:
                session = None
            for key in versions:
                if session and hmac.compare_digest(
                    (session.record.token_hash or "").encode(), token_hash(key, token).encode()
                ):
                    return Principal(key, first_user(session.record.user), session, session.record.token_hash)
        raise AuthenticationError(
            "The session token is not valid. Its session may have expired or been deleted.",
            headers={"www-authenticate": "Bearer"},
        )


def _secret_in(headers: Mapping[str, str]) -> str:
    """As OpenAI's clients send it, or else Azure's, or else Anthropic's."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and bearer.strip():
        return bearer.strip()
    return headers.get("api-key") or headers.get("x-api-key", "")


def _check_own(session: Session, session_id: str | None) -> None:
    if session_id not in (None, session.session_id):
        raise ForbiddenError("A session token acts only in its own session.", param="session_id")
