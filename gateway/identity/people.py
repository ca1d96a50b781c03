"""A person whom the issuer vouches for. Their roles add up to the settings of a key, which is theirs alone."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gateway.common.patterns import matches
from gateway.config import PEOPLE_KEY, KeySettings, RoleSettings
from gateway.store.users import account_of

LISTS = ("tools", "models", "collections", "writable_collections", "relay_paths")
LIMITS = ("requests_per_minute", "tokens_per_day", "usd_per_day", "usd_per_month")


class Claims(NamedTuple):
    """What the issuer says of a person."""

    user: str
    groups: tuple[str, ...]
    expires_at: float


class Person(KeySettings, kw_only=True, frozen=True):
    """Its `name` is `identity`, as everybody's is, and its `user` is the person. Its `key` is the issuer's URL, which
    ties what is stored to that issuer and lets nobody in."""

    user: str
    groups: tuple[str, ...]
    roles: tuple[str, ...]
    own_account: str
    version: int
    """Of the keyring whose roles it was made from."""

    @property
    def account(self) -> str:
        return self.own_account

    @property
    def label(self) -> str:
        return f"The person {self.user!r}"


def person_with_roles(
    issuer: str, user: str, groups: tuple[str, ...], every_role: Mapping[str, RoleSettings], version: int
) -> Person | None:
    """None if their groups give them no role."""
    held = {name: role for name, role in every_role.items() if _is_in(role, groups)}
    if not held:
        return None
    roles = held.values()
    settings: dict[str, Any] = {}
    for name in LISTS:
        settings[name] = _union(getattr(role, name) for role in roles)
    for name in LIMITS:
        settings[name] = max(filter(None, (getattr(role, name) for role in roles)), default=None)
    return Person(
        name=PEOPLE_KEY,
        key=issuer,
        user=user,
        groups=groups,
        roles=tuple(held),
        own_account=account_of(PEOPLE_KEY, user),
        version=version,
        admin=any(role.admin for role in roles),
        auditor=any(role.auditor for role in roles),
        approver=_approver([role.approver for role in roles]),
        mode=next((role.mode for role in roles if role.mode), None),
        **settings,
    )


def groups_with_roles(groups: tuple[str, ...], every_role: Mapping[str, RoleSettings]) -> tuple[str, ...]:
    """Those that give the same roles as all of them do. A person may be in hundreds."""
    named = [name for role in every_role.values() if "*" not in role.groups for name in role.groups]
    return tuple(group for group in groups if matches(named, group))


def _is_in(role: RoleSettings, groups: tuple[str, ...]) -> bool:
    return "*" in role.groups or any(matches(role.groups, group) for group in groups)


def _union(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(name for each in lists for name in each))


def _approver(grants: list[bool | list[str]]) -> bool | list[str]:
    if True in grants:
        return True
    return _union(each for each in grants if isinstance(each, list)) or False
