"""The ledger: a record of each request, an audit trail, daily totals, and the figures behind the dashboard's charts.

The `recorder` hears of activities and makes `records` of them. They wait in the `writer`'s backlog, and go to the
`database` as one `batch` a second. `sqlite` and `postgres` are the two databases, and share one `schema` and all of
their SQL. `reading`, `usage` and `history` hold the questions that can be asked, and `Ledger` puts it all together.
"""

from gateway.records.ledger.ledger import Ledger

__all__ = ["Ledger"]
