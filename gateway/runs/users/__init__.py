"""A key's named users: who they are, a copy of what is theirs, and erasing it.

`gateway.store.users` has the index that leads to a user's records, and `belongings` reads it. `export` writes those to
a zip. `erasure` removes them, and has every process stop the user's work through `notices`. From a session that other
users have written to, only one user's `share` is taken. What earlier formats left `unowned` is found through the
ledger.
"""

from gateway.runs.users.belongings import is_known, keys_with_users, list_users
from gateway.runs.users.erasure import Erased, Erasures
from gateway.runs.users.export import export_user

__all__ = ["Erased", "Erasures", "export_user", "is_known", "keys_with_users", "list_users"]
