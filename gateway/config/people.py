"""The company's issuer of tokens, and the roles that its groups give."""

from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta

from gateway.common.hosts import is_loopback
from gateway.config.section import Count, Dollars, Seconds, Section, check_url
from gateway.core.options import Mode

Text = Annotated[str, Meta(min_length=1)]


class IdentitySettings(Section, kw_only=True, frozen=True):
    """The OpenID Connect issuer whose tokens work in place of keys."""

    issuer: str
    """As its tokens give it in `iss`. The rest is found by discovery. Plain HTTP is only for loopback."""
    audience: Text
    """What a token must have in `aud`."""
    user_claim: Text = "sub"
    """The claim that names the person. It must be one that people cannot change for themselves."""
    groups_claim: Text = "groups"
    """The claim that lists their groups. It may be a dotted path, such as `realm_access.roles`."""
    client_id: Text | None = None
    """With it, people can sign in to the dashboard."""
    client_secret: Text | None = None
    """That client's secret. A public client has none."""
    scopes: list[str] | None = None
    """What a sign-in asks for, an IDE's too. Null: the dashboard asks for what the issuer offers of `openid profile
    email groups`."""
    dashboard_seconds: Seconds = 3600
    """How long a sign-in to the dashboard lasts. The person's groups are read again at the next one."""

    def __post_init__(self) -> None:
        check_private_url("issuer", self.issuer)
        if self.client_secret and not self.client_id:
            raise ValueError("client_secret is set, but client_id is not")


class RoleSettings(Section, kw_only=True, frozen=True):
    """What the people of some groups may do. A person has the union of their roles, and limits of their own."""

    groups: list[str]
    """Names or globs, of the issuer's groups. `*` is everybody whom it signs in."""
    admin: bool = False
    """As for a key. The lists below still say what an admin may use."""
    approver: bool | list[str] = False
    """May decide others' approvals: of every tool, or of these names or globs."""
    auditor: bool = False
    """May read the ledger and the metrics."""
    tools: list[str] = []
    """Names or globs."""
    models: list[str] = []
    """Names or globs, of models and agents."""
    collections: list[str] = []
    """Names or globs, of the knowledge base's collections that they may search."""
    writable_collections: list[str] = []
    """Those of their collections whose documents they may list, add and remove."""
    mode: Mode | None = None
    """The mode where neither the request nor the session has one. The first role that sets it counts."""
    requests_per_minute: Count | None = None
    """For each person. Of each limit, the largest that their roles set counts."""
    tokens_per_day: Count | None = None
    """For each person, in a UTC day."""
    usd_per_day: Dollars | None = None
    """For each person, in a UTC day. With it, a model that has no price is refused."""
    usd_per_month: Dollars | None = None
    """For each person, in a calendar month."""
    relay_paths: list[str] = []
    """The other OpenAI paths, or globs of them, that are relayed."""


def check_private_url(name: str, url: str) -> None:
    """Whoever could change what comes from the issuer could sign in as anybody."""
    check_url(name, url)
    parts = urlsplit(url)
    if parts.scheme != "https" and not is_loopback(parts.hostname or ""):
        raise ValueError(f"{name} must begin with https://, unless its host is loopback")
