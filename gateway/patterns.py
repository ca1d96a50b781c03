"""Lists of names and globs, as keys, agents, sessions and requests use them."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(patterns: Iterable[str] | None, name: str) -> bool:
    """Null is no restriction, and an empty list matches nothing."""
    return patterns is None or any(name == p or (is_glob(p) and fnmatchcase(name, p)) for p in patterns)


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern
