"""The cache of tool results.

`ToolCallCache` takes `reads`, and its `flights` join identical ones. A `store`, in `memory`
or in `redis`, holds the entries, the limits and the counts. `prompts` is about the providers' caches.

An entry is never stale, because of a clock that ticks at each ending of a tag. A read takes the clock's reading, its
*stamp*, before its tool runs. Its result is stored, served or shared only while none of its tags has ended since. So
ending a tag is one write, however many entries have it. A call with side effects ends its tags before it runs and
again afterwards, and *holds* them in between: a read of a held tag gets no stamp.
"""

from gateway.cache.calls import ToolCallCache
from gateway.cache.reads import Fetched, Read
from gateway.cache.stats import CacheStats, ToolStats

__all__ = ["CacheStats", "Fetched", "Read", "ToolCallCache", "ToolStats"]
