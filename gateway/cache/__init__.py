"""The cache of tool results. `ToolCallCache` makes keys and joins identical calls; a store, in memory or in Redis,
holds the entries, the limits and the counts.

An entry is never stale, because of a clock that ticks at each ending of a tag. A read takes the clock's reading, its
*stamp*, before its tool runs. Its result is stored, served or shared only while none of its tags has ended since. So
ending a tag is one write, however many entries have it. A call with side effects ends its tags before it runs and
again afterwards, and *holds* them in between: a read of a held tag gets no stamp.
"""

from gateway.cache.calls import Answer, Read, ToolCallCache
from gateway.cache.stats import CacheStats, ToolStats

__all__ = ["Answer", "CacheStats", "Read", "ToolCallCache", "ToolStats"]
