"""Who may do what: keys and tokens make a `Caller`, a request makes of it a `Grant`, and a `Meter` counts its use."""

from gateway.access.grants import Grant
from gateway.access.keys import LOCAL_KEY, Caller, Keyring
from gateway.access.meters import LocalMeter, Meter, RedisMeter
from gateway.access.policy import Access

__all__ = ["LOCAL_KEY", "Access", "Caller", "Grant", "Keyring", "LocalMeter", "Meter", "RedisMeter"]
