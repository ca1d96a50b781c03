"""Which hosts and addresses `allow_hosts` lets a request reach. No I/O."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Self

from gateway.toolspec import ToolError

Address = IPv4Address | IPv6Address

WITH_PORT = re.compile(r"(?P<host>\[.+\]|[^:]+):(?P<port>\d{1,5})")
NAME = re.compile(r"\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")

NAT64 = IPv6Network("64:ff9b::/96")
GLOBAL_UNICAST = IPv6Network("2000::/3")
# Not public, though `is_global` says so in some or all of the Python versions that we run on.
SPECIAL = (
    IPv4Network("168.63.129.16/32"),  # Azure's host agent
    IPv4Network("192.0.0.0/24"),  # protocol assignments
    IPv4Network("192.88.99.0/24"),  # 6to4 relays
    IPv6Network("2002::/16"),  # 6to4, which can wrap any IPv4 address
    IPv6Network("3fff::/20"),  # documentation
)


def is_public(address: Address) -> bool:
    """Whether this is an ordinary host on the internet."""
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address not in GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in network for network in SPECIAL)


def canonical(host: str) -> str:
    """The one spelling of a name: lower case, ASCII, and no final dot."""
    return host.removesuffix(".").encode("idna").decode().lower()


@dataclass(frozen=True, slots=True)
class _HostRule:
    """One entry of `allow_hosts`: a pattern for names, or a network, with or without a port."""

    target: str | IPv4Network | IPv6Network
    port: int | None

    @classmethod
    def parse(cls, entry: str) -> Self:
        host = entry
        port = None
        if match := WITH_PORT.fullmatch(entry):
            host = match["host"]
            port = int(match["port"])
        with suppress(ValueError):
            return cls(ip_network(host.strip("[]")), port)
        with suppress(UnicodeError):
            name = canonical(host)
            if NAME.fullmatch(name) and not re.fullmatch(r"\*\.[\d.]+", name):
                return cls(name, port)
        raise ValueError(
            f"allow_hosts: {entry!r} is not a host. Write it with no scheme or path, as api.example.com, "
            "*.example.com, *, 10.0.0.5:8080 or 10.0.0.0/8"
        )

    def matches(self, host: str) -> bool:
        if isinstance(self.target, str):
            return fnmatchcase(host, self.target)
        try:
            return ip_address(host) in self.target
        except ValueError:
            return False

    def lists(self, host: str, address: Address) -> bool:
        """A name never vouches for a private address, as whoever runs its DNS picks that. `localhost` has no DNS."""
        if isinstance(self.target, str):
            return self.target == host == "localhost" and address.is_loopback
        return address in self.target


class HostRules:
    """A request must pass twice: by the host in its URL, and by the address that this host resolves to."""

    def __init__(self, allow_hosts: Iterable[str]) -> None:
        self._rules = [_HostRule.parse(entry) for entry in allow_hosts]

    def allows_host(self, host: str, port: int) -> bool:
        return any(rule.matches(canonical(host)) for rule in self._on(port))

    def allows_address(self, host: str, port: int, address: Address) -> bool:
        return is_public(address) or any(rule.lists(canonical(host), address) for rule in self._on(port))

    def reachable(self, host: str, port: int, resolved: Iterable[str]) -> list[Address]:
        """Those of a host's addresses that may be connected to, in order. Having none is an error."""
        addresses = dict.fromkeys(map(ip_address, resolved))
        if allowed := [address for address in addresses if self.allows_address(host, port, address)]:
            return allowed
        raise ToolError(f"The host {host} is not allowed: it has a private address that allow_hosts does not list.")

    def _on(self, port: int) -> Iterable[_HostRule]:
        return (rule for rule in self._rules if rule.port in (None, port))
