"""What every section of the settings is made of."""

from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct

MIB = 1024 * 1024
KEY_CHARS = 16
KEY_TOO_SHORT = f"has fewer than {KEY_CHARS} characters; make one with `openssl rand -hex 32`"

Count = Annotated[int, Meta(ge=1, le=2**53)]
Dollars = Annotated[float, Meta(gt=0, le=1e6)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
SecondsOrZero = Annotated[float, Meta(ge=0, le=1e9)]
Name = Annotated[str, Meta(min_length=1, max_length=128)]


class Section(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    def __repr__(self) -> str:
        """Settings hold credentials, and a repr ends up in logs and tracebacks."""
        return f"{type(self).__name__}({getattr(self, 'name', '...')})"


def check_url(name: str, url: str, schemes: tuple[str, ...] = ("http", "https")) -> None:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:  # its own text quotes what it took for the port, which may be part of a password
        raise ValueError(f"{name} has a bad host or port; percent-encode any of / ? # @ in a password") from None
    if parts.scheme not in schemes or not (parts.hostname or parts.scheme == "unix") or port == 0:
        raise ValueError(f"{name} must be a URL that begins with {schemes[0]}:// or {schemes[1]}://")
