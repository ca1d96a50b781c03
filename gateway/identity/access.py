"""From a request's credentials to what it may reach."""

import hmac
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gateway.config import PEOPLE_KEY, KeySettings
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
    TokenAddress,
    new_token,
    token_address,
    token_hash,
)
from gateway.identity.live_keys import LiveKeys
from gateway.identity.meter import Meter
from gateway.identity.people import Claims, Person
from gateway.identity.policy import Policy, current_policy
from gateway.identity.principal import Principal
from gateway.identity.tokens import VerifiedTokens, is_jwt
from gateway.records.activities import current_request
from gateway.session import Session, SessionManager
from gateway.store import Store, User, users
from gateway.store.users import account_of

if TYPE_CHECKING:
    from gateway.identity.issuer import Issuer


class Access:
    def __init__(
        self,
        keyring: Keyring,
        sessions: SessionManager,
        meter: Meter,
        store: Store,
        spend_since: SpendSince,
        issuer: "Issuer | None" = None,
    ) -> None:
        self.keyring = keyring
        self.meter = meter
        self.live_keys = LiveKeys(store, keyring)
        self.configured_budgets = ConfiguredBudgets(keyring, meter, spend_since)
        self.issuer = issuer
        self._tokens = VerifiedTokens(issuer, keyring) if issuer else None
        self._sessions = sessions

    async def authenticate(
        self, headers: Mapping[str, str], *, may_count_later: bool = False, counts: bool = True
    ) -> Principal:
        """Find who asks, and count the request against its key. Header names are in lower case.

        With `may_count_later`, a relay's `Bill` may count it as it holds the budgets, which saves a trip to Redis.
        Call `count` before any other work for the request, and at its end. Without `counts`, it is always left to that.
        """
        secret = _secret_in(headers)
        principal = self._tokens.known(secret) if self._tokens else None
        if principal is None:
            key = self.keyring.find(secret) or await self.find_key(secret)
            if key is None and secret.startswith(TOKEN_PREFIX):
                principal = await self._token_holder(secret)
            elif key or self.keyring.open:
                key = key or LOCAL_KEY
                principal = Principal(key, key.user or first_user(headers.get("x-user-id")))
            elif self._tokens and is_jwt(secret):
                principal = await self._tokens.verify(secret)
            elif owner := self.keyring.former_owner(secret):
                if request := current_request.get():
                    request.key = owner
                problem = "The API key is not valid. It has been revoked or replaced, or has expired."
                raise AuthenticationError(problem, headers={"www-authenticate": "Bearer"})
            else:
                problem = (
                    "The API key is not valid." if secret else "An API key is needed, as `Authorization: Bearer KEY`."
                )
                raise AuthenticationError(problem, headers={"www-authenticate": "Bearer"})
        if request := current_request.get():  # now, so that a refusal is counted under its key
            request.key = principal.key.name
            request.user = principal.user
            if isinstance(principal.key, Person):
                request.roles = principal.key.roles
        if not counts or (may_count_later and self.meter.gains_by_counting_later(principal.key)):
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
        own_user = principal.key.user
        user = own_user or first_user(principal.user, user)
        if session:
            _check_own(session, options.session_id)
            user = own_user or first_user(session.record.user)
            context = session.record.context
        elif options.session_id is not None:
            account = principal.key.account
            session = await self._sessions.get_or_create_session(options.session_id, key=account, by=user)
            user = own_user or first_user(session.record.user, user)
            if context is None:
                context = session.record.context
        if request := current_request.get():
            request.user = user
            if isinstance(principal.key, Person):  # a worker's request has shown no credentials
                request.roles = principal.key.roles
            request.session_id = session.session_id if session else None
        policy = Policy(principal, session, user, context, self._sessions.workspaces, self.keyring, self.meter)
        if user:
            policy.person = User(self._sessions.store, principal.key.name, user)
            if session:
                session.writer = policy.person
        policy.narrow(options.tools, options.collections)
        if options.no_cache:
            policy.reads_afresh = True
        current_policy.set(policy)
        return policy

    def sign(self, session: Session, principal: Principal) -> None:
        """For a write to a session that is no turn or call. It is the user's whom the request names."""
        if principal.user and not session.record.user and session.record.key == principal.key.account:
            session.writer = User(self._sessions.store, principal.key.name, principal.user)

    def bill(self, policy: Policy) -> Bill:
        return Bill(policy, self.meter)

    def account(self, principal: Principal, asked: str | None, user: str | None = None) -> str:
        """The account whose sessions a request is about: only an admin may ask for another's.

        A person's is asked for as the key `identity` with their `user`.
        """
        if asked == PEOPLE_KEY and user:
            asked = account_of(asked, user)
        if asked in (None, principal.key.name, principal.key.account):
            return principal.key.account
        principal.require_admin()
        if asked == PEOPLE_KEY:
            raise BadRequestError("Each person has sessions of their own. Name one with `user`.", param="user")
        assert asked is not None
        return asked

    async def session(self, principal: Principal, session_id: str, key: str | None = None) -> Session:
        """An existing session that the caller may reach."""
        key = self.account(principal, key)
        if principal.session:
            _check_own(principal.session, session_id)
            return principal.session
        session = await self._sessions.require_session(session_id, key=key)
        request = current_request.get()
        if request and len(session.record.everybody) == 1:
            request.concerns = users.key_of(session.record.key), session.record.everybody[0]
        return session

    def key_of(self, account: str, asker: Principal | None = None) -> KeySettings:
        """Only a person can act for their own account: nobody else knows which groups they are in now."""
        if asker and asker.person and asker.key.account == account:
            return asker.key
        if key := self.keyring.named(account):
            return key
        raise NotFoundError(f"There is no key named {account[:128]!r}.", param="key")

    async def issue_token(self, session: Session, asker: Principal | None = None) -> str:
        """Make the session's token, in place of any earlier one. Only its hash is stored."""
        key = self.key_of(session.record.key, asker)
        address = TokenAddress(key.account, session.session_id)
        if asker and isinstance(key, Person):
            address.person = Claims(key.user, key.groups, asker.expires_at)
        token = new_token(address)
        hashed = token_hash(key, token)
        await session.update(lambda _: {"token_hash": hashed})
        return token

    async def _token_holder(self, token: str) -> Principal:
        address = token_address(token)
        if address and (versions := self._keys_at(address)):
            try:
                session = await self._sessions.get_session(address.session_id, key=address.account)
            except BadRequestError:
                session = None
            for key in versions:
                if session and hmac.compare_digest(
                    (session.record.token_hash or "").encode(), token_hash(key, token).encode()
                ):
                    principal = Principal.of(key, first_user(session.record.user))
                    principal.session = session
                    principal.token_hash = session.record.token_hash
                    return principal
        raise AuthenticationError(
            "The session token is not valid. Its session may have expired or been deleted.",
            headers={"www-authenticate": "Bearer"},
        )

    def _keys_at(self, address: TokenAddress) -> list[KeySettings]:
        claims = address.person
        if claims is None:
            return self.keyring.versions(address.account)
        person = self.keyring.person(claims.user, claims.groups)
        if person is None or person.account != address.account or claims.expires_at <= time.time():
            return []
        return [person]


def _secret_in(headers: Mapping[str, str]) -> str:
    """As OpenAI's clients send it, or else Azure's, or else Anthropic's."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and bearer.strip():
        return bearer.strip()
    return headers.get("api-key") or headers.get("x-api-key", "")


def _check_own(session: Session, session_id: str | None) -> None:
    if session_id not in (None, session.session_id):
        raise ForbiddenError("A session token acts only in its own session.", param="session_id")
