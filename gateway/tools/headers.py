"""Headers from the configuration, in which `{{credential.NAME}}` and `{{user}}` stand for the caller's own."""

import re
import string
from collections.abc import Iterable, Mapping
from urllib.parse import quote

from gateway.common.redaction import is_secret_name
from gateway.toolspec import ToolContext, ToolError

CREDENTIAL_NAME = r"[A-Za-z0-9_.-]{1,64}"

_PLACEHOLDER = re.compile(rf"\{{\{{\s*(?:user|credential\.({CREDENTIAL_NAME}))\s*\}}\}}")
_KEPT_IN_A_USER = string.punctuation.replace("%", "")


def is_header(name: str, value: str) -> bool:
    return bool(re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)) and value.isascii() and value.isprintable()


def check(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if not is_header(name, value.strip()):
            raise ValueError(f"the header {name!r} must be one line of ASCII")
        if "{{" in _PLACEHOLDER.sub("", value):
            raise ValueError(
                f"the header {name!r} has a placeholder other than {{{{credential.NAME}}}} or {{{{user}}}}"
            )


def has_placeholder(value: str) -> bool:
    return _PLACEHOLDER.search(value) is not None


def per_user(headers: Mapping[str, str]) -> bool:
    return any(map(has_placeholder, headers.values()))


def shared(headers: Mapping[str, str]) -> dict[str, str]:
    """Those that are the same for everybody."""
    return {name: value for name, value in headers.items() if not has_placeholder(value)}


def secrets_among(named: Iterable[tuple[str, str]]) -> list[str]:
    """What is given under a name such as `API_KEY` or `Authorization`, whole and less a scheme such as `Bearer`.

    Other values are left alone: redacting `LOG_LEVEL: info` would mangle every result that says "info".
    """
    values = [value.strip() for name, value in named if is_secret_name(name) and not value.startswith("--")]
    return [*values, *(value.split()[-1] for value in values if len(value.split()) == 2)]


async def credentials_for(headers: Mapping[str, str], ctx: ToolContext) -> dict[str, str]:
    names = [name for value in headers.values() for name in _PLACEHOLDER.findall(value) if name]
    return {name: await ctx.credential(name) for name in dict.fromkeys(names)}


async def filled(headers: Mapping[str, str], ctx: ToolContext) -> dict[str, str]:
    """The headers to send for this caller, with their names in lower case."""
    return fill(headers, ctx.user, await credentials_for(headers, ctx))


def fill(headers: Mapping[str, str], user: str | None, credentials: Mapping[str, str]) -> dict[str, str]:
    def value_of(placeholder: re.Match[str]) -> str:
        if name := placeholder[1]:
            if not is_header("name", credentials[name]):
                raise ToolError(f"The credential {name!r} cannot go in a header, since it is not one line of ASCII.")
            return credentials[name]
        if not user:
            raise ToolError("This tool acts for a user, and the request names none. Send X-User-Id.")
        return quote(user, _KEPT_IN_A_USER + (" " if user == user.strip() else ""))

    return {name.lower(): _PLACEHOLDER.sub(value_of, value.strip()) for name, value in headers.items()}
