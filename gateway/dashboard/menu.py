"""Who sees which part of the dashboard. `app.py` lists the sections."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from gateway.api.request import ApiRequest
from gateway.errors import ForbiddenError
from gateway.identity import Principal

Right = Callable[[Principal], bool]


def admins(principal: Principal) -> bool:
    return principal.admin


def auditors(principal: Principal) -> bool:
    return principal.auditor


def approvers(principal: Principal) -> bool:
    return principal.approver


def people(principal: Principal) -> bool:
    return principal.proof == "person"


def those_with_a_model(principal: Principal) -> bool:
    return principal.proof != "token" and principal.key.models != []


@dataclass(frozen=True)
class MenuSection:
    """An entry of the menu."""

    name: str
    """Its label, its icon, and the path of its first page."""
    right: Right
    pages: Sequence[Any]
    api: Sequence[Any] = ()
    """The routes that its scripts call. They need its right, and then whatever they need outside the dashboard."""
    path: str | None = None
    """Where that is not its name."""

    @property
    def place(self) -> str:
        """From /dashboard on."""
        return f"/{self.name}" if self.path is None else self.path


def groups_of(request: ApiRequest, principal: Principal | None) -> dict[str, list[MenuSection]]:
    """The principal's sections, under their headings. A heading with none is left out."""
    groups: dict[str, list[MenuSection]] = {}
    for heading, sections in request.app.state["menu"].items():
        for section in sections:
            if principal and section.right(principal):
                groups.setdefault(heading, []).append(section)
    return groups


def menu_of(request: ApiRequest, principal: Principal | None) -> list[MenuSection]:
    return list(chain.from_iterable(groups_of(request, principal).values()))


def first_place(request: ApiRequest, principal: Principal) -> str:
    menu = menu_of(request, principal)
    if not menu:
        raise not_theirs(principal, "any page of the dashboard")
    return menu[0].place


def not_theirs(principal: Principal, what: str) -> ForbiddenError:
    who = "A session token" if principal.session else principal.key.label
    return ForbiddenError(f"{who} may not use {what}.")
