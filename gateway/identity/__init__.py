"""Who may do what, and how much.

- A `Principal` is who asks. `Access` finds it from a key, of the configuration or of `live_keys`, or from a token.
- A `Person` is the key that roles add up to (`people`), for whoever holds one of the `issuer`'s `tokens`.
- A `Policy` is what one request of it may use: the key's, the session's, the agent's and the request's lists together.
- A `Bill` adds up what that request spends. Each model call is handed it.
- The `Meter` counts requests and spend against the rate and the `budgets` of a key and a session.
"""

from gateway.identity.access import Access
from gateway.identity.bill import Bill
from gateway.identity.keys import LOCAL_KEY, Keyring
from gateway.identity.meter import Meter
from gateway.identity.people import Person
from gateway.identity.policy import Policy
from gateway.identity.principal import Principal, StoredPrincipal

__all__ = [
    "LOCAL_KEY",
    "Access",
    "Bill",
    "Keyring",
    "Meter",
    "Person",
    "Policy",
    "Principal",
    "StoredPrincipal",
]
