"""The ledger: a record of each request, an audit trail, daily totals, and the figures behind the dashboard's charts.

`making` turns activities into `rows`. They wait in the `writer`'s backlog, and go to the `database` as one `batch` a
second. `sqlite` and `postgres` are the two databases, and share one `schema` and all of their SQL. `reading`, `usage`
and `history` hold the questions that can be asked, `erasing` takes a user out, and `Ledger` puts it all together.

Some rows must outlive their process. While the database is down they are set `aside` in the store, and a background run
is `carrying` its own in its log. Such a row may come twice, or in parts, and `joining` makes it count once.
"""

from gateway.records.ledger.ledger import Ledger

__all__ = ["Ledger"]
