"""Whether a query gives the same rows for the same file, so that its result may be cached.

The gateway must know before the worker starts, and does not load DuckDB. So this goes by the query's words, and errs
towards "no". A test holds the names against DuckDB's catalogue, whose `stability` cannot be used as it is: it has
`year()` as unstable, since that follows the time zone, and `age()` as stable, though it reads the clock.
"""

import re

_FUNCTIONS = (
    r"random|setseed|gen_random_uuid|uuid(?:v\d)?|reservoir_quantile|duckdb_\w+|pragma_\w+",
    r"now|today|age|ago|get_current_\w+|transaction_timestamp|txid_current|pg_\w+_time",
    r"nextval|currval|setval|error|stats|sleep_ms|pg_sleep|vector_type|write_log",
    r"query|json_execute_serialized_sql|(?:list_|array_)?aggr(?:egate)?",  # these run what a string names
)
_KEYWORDS = r"current_\w+|localtime(?:stamp)?|(?:table)?sample"
# A function's name may be quoted, and a comment may stand before its bracket.
_UNSTABLE = re.compile(rf'\b(?:{"|".join(_FUNCTIONS)})"?\s*(?:\(|/\*|--)|\b(?:{_KEYWORDS})\b', re.IGNORECASE)


def is_stable(sql: str) -> bool:
    return _UNSTABLE.search(sql) is None
