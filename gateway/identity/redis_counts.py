"""Counting keys' requests, holds and spend in Redis. One script takes a hold, and one settles it.

They run in a full Redis too, or a key with limits could not delete anything. What they write is small.
"""

import secrets
import time
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import quote

from cachetools import TTLCache
from msgspec import Struct

from gateway.common.redis_link import EVEN_WHEN_FULL, Argument, RedisLink
from gateway.identity.budgets import MOST_COUNTED, NOTHING, Budget, Cost, Hold, too_many_requests
from gateway.session.records import PER_DOLLAR

_MOST_REMEMBERED = 100_000
_HOLD_SECONDS = 30
"""How long Redis keeps a hold that is not renewed, as when its process has died."""

# In each script, KEYS are those of one API key: its requests, as a list of times; its holds, as a hash of
# "TOKENS MONEY EXPIRY" by id; and the spend of each budget. ARGV[1] is a hold's id, and ARGV[2] its "TOKENS MONEY".
_SHARED = f"""{EVEN_WHEN_FULL}
local clock = redis.call('TIME')
local function hold()
  redis.call('HSET', KEYS[2], ARGV[1], ARGV[2] .. ' ' .. clock[1] + {_HOLD_SECONDS})
  redis.call('EXPIRE', KEYS[2], {_HOLD_SECONDS})
end
"""

# ARGV[3] is the rate, or 0. Then come each budget's limit and unit. With no ARGV[2], others' holds do not count.
_TAKE = f"""{_SHARED}
if ARGV[3] ~= '0' then
  local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
  local oldest = redis.call('LINDEX', KEYS[1], ARGV[3] - 1)
  if oldest and oldest + 60000 > now then return {{'too fast', oldest + 60000 - now}} end
  redis.call('LPUSH', KEYS[1], now)
  while redis.call('LINDEX', KEYS[1], -1) + 60000 <= now do redis.call('RPOP', KEYS[1]) end
  redis.call('EXPIRE', KEYS[1], 60)
end
local held = {{tokens = 0, money = 0}}
local holds = ARGV[2] ~= '' and redis.call('HGETALL', KEYS[2]) or {{}}
for i = 1, #holds, 2 do
  local tokens, money, expiry = string.match(holds[i + 1], '(%d+) (%d+) (%d+)')
  if tonumber(expiry) > tonumber(clock[1]) then
    held.tokens = held.tokens + tokens
    held.money = held.money + money
  else
    redis.call('HDEL', KEYS[2], holds[i])
  end
end
local full
for i = 1, #KEYS - 2 do
  local left = ARGV[2 + 2 * i] - (redis.call('GET', KEYS[2 + i]) or 0)
  if left <= 0 then return {{'spent', i - 1}} end
  if held[ARGV[3 + 2 * i]] >= left then full = i - 1 end
end
if full then return {{'full', full}} end
if ARGV[1] ~= '' then hold() end
return {{'taken', 0}}
"""

_RENEW = _SHARED + "if redis.call('HEXISTS', KEYS[2], ARGV[1]) == 1 then hold() end"

# After the id come each budget's amount and lifetime.
_ADD = f"""{EVEN_WHEN_FULL}
redis.call('HDEL', KEYS[2], ARGV[1])
for i = 1, #KEYS - 2 do
  redis.call('INCRBY', KEYS[2 + i], ARGV[2 * i])
  redis.call('EXPIRE', KEYS[2 + i], ARGV[1 + 2 * i])
end
"""

# Its one key is a spend. ARGV: a total, and its lifetime.
_RAISE = f"""{EVEN_WHEN_FULL}
if tonumber(redis.call('GET', KEYS[1]) or 0) < tonumber(ARGV[1]) then
  redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
end
"""


class _Held(Struct):
    id: str
    amounts: str
    renew_at: float


class RedisCounts:
    def __init__(self, redis: RedisLink) -> None:
        self.too_fast: TTLCache[str, bool] = TTLCache(_MOST_REMEMBERED, 60)
        """The accounts that have had a request refused in the last minute."""
        self._redis = redis
        self._held: dict[Hold, _Held] = {}
        self._carried_over: set[str] = set()

    async def take(self, hold: Hold) -> Budget | None:
        """Returns a budget whose rest others hold, if there is one. Then nothing is held."""
        keys = await self._keys(hold.key.account, hold.of_key)
        hold_id = ""
        amounts = ""
        if hold.most and hold.of_key:
            money = round(hold.most.usd * PER_DOLLAR)
            amounts = f"{min(hold.most.tokens, MOST_COUNTED)} {min(money, MOST_COUNTED)}"
        if amounts and hold.most != NOTHING:
            # It is noted first, so that it is freed even if Redis's answer is never read.
            hold_id = secrets.token_hex(8)
            self._held[hold] = _Held(hold_id, amounts, time.monotonic() + _HOLD_SECONDS / 3)
        rate = hold.key.requests_per_minute if hold.is_request else 0
        hold.is_request = False
        arguments: list[Argument] = [hold_id, amounts, rate or 0]
        for budget in hold.of_key:
            arguments += [budget.limit, "money" if budget.is_money else "tokens"]

        outcome, number = await self._redis.script(_TAKE, keys, arguments)
        if outcome == b"taken":
            return None
        self._held.pop(hold, None)
        if outcome == b"too fast":
            self.too_fast[hold.key.account] = True
            raise too_many_requests(hold.key, number / 1000)
        budget = hold.of_key[int(number)]
        if outcome == b"spent":
            raise budget.used_up()
        return budget

    async def add(self, hold: Hold, cost: Cost) -> None:
        """Free the hold, and count the cost. A hold that Redis is not told of expires by itself."""
        held = self._held.pop(hold, None)
        if held is None and cost == NOTHING:
            return
        arguments: list[Argument] = [held.id if held else ""]
        for budget in hold.of_key:
            arguments += [budget.amount_of(cost), budget.counter.ttl]
        await self._redis.script(_ADD, await self._keys(hold.key.account, hold.of_key), arguments)

    async def renew(self) -> None:
        for hold, held in list(self._held.items()):
            if held.renew_at <= time.monotonic():
                held.renew_at = time.monotonic() + _HOLD_SECONDS / 3
                await self._redis.script(_RENEW, await self._keys(hold.key.account, ()), [held.id, held.amounts])

    async def spent(self, budget: Budget) -> int:
        keys = await self._keys(budget.counter.key, [budget])
        return int(await self._redis.command("GET", keys[-1]) or 0)

    async def raise_to(self, budget: Budget, total: int) -> None:
        counter = budget.counter
        await self._redis.script(_RAISE, [_prefix(counter.key) + counter.name], [total, counter.ttl])

    async def _keys(self, key_name: str, budgets: Sequence[Budget]) -> list[str]:
        prefix = _prefix(key_name)
        keys = [prefix + "requests", prefix + "holds"]
        for budget in budgets:
            if budget.counter.name not in self._carried_over:
                await self._carry_over(budget)
            keys.append(prefix + budget.counter.name)
        return keys

    async def _carry_over(self, budget: Budget) -> None:
        """The first format kept each spend under a name of its own, which on a cluster no one script can reach.

        Every process does this before it first uses a counter, so nothing is added until the old spend is in it.
        """
        earlier = await self._redis.command("GET", f"toolway:{budget.counter.name}".replace("}", "%7D"))
        if earlier:
            await self.raise_to(budget, int(earlier))
        if len(self._carried_over) > _MOST_REMEMBERED:  # each day brings new counters
            self._carried_over.clear()
        self._carried_over.add(budget.counter.name)


@lru_cache(4096)
def _prefix(key_name: str) -> str:
    """In a cluster, the tag puts all that is counted for one key on the same node."""
    return f"toolway:meter:2:{{{quote(key_name)}}}:"
