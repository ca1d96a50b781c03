"""Who may do what.

Keys, from the configuration or from `live_keys`, and tokens make a `Principal`, and a request makes of it a `Policy`. A
`Bill` adds up what the request spends, and a `Meter` counts that against the `budgets` of its key and its session.
"""

from gateway.identity.access import Access
from gateway.identity.bill import Bill
from gateway.identity.keys import LOCAL_KEY, Keyring, Principal
from gateway.identity.meter import Meter
from gateway.identity.policy import Policy

__all__ = ["LOCAL_KEY", "Access", "Bill", "Keyring", "Meter", "Policy", "Principal"]
