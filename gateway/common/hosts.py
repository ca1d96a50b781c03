"""Names of hosts."""

import ipaddress
from contextlib import suppress
from functools import lru_cache


@lru_cache(256)
def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return host == "localhost"
