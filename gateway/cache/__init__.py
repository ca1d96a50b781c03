"""The cache of tool results. `ToolCallCache` makes keys and joins identical calls; a store, in memory or in Redis,
holds the entries, the limits and the counts."""

from gateway.cache.calls import ToolCallCache
from gateway.cache.stats import CacheStats, ToolStats

__all__ = ["CacheStats", "ToolCallCache", "ToolStats"]
