"""The scripts of the Redis store, and the bytes that they share with it.

An owner has three keys, in this order:

| key | holds |
|---|---|
| `records`, a hash | `NAME`: the value. `\\xff NAME`: its `META`, if any. `\\xfe ID NUMBER`: a piece of a value. |
| `names`, a sorted set | Each `NAME`, for scans, and each `\\xff NAME`, for dropping |
| `backlog`, a list | The batches of a large change that has been decided, and is not yet all applied |

No name begins with those bytes, since it is UTF-8. A script that finds a backlog applies one batch of it and answers
`BUSY`, so nobody sees half a change, and any replica finishes one whose writer has died.

A batch is a row of steps. A step is a letter, and then a name, a meta and a value, each after its length.
"""

import struct

DONE, UNMET, BUSY, LAPSED = range(4)
DROP, DELETE, EXPIRE, PUT, PIECE = b"D", b"d", b"x", b"p", b"+"
EXPECT_VALUE, EXPECT_NONE = b"=", b"!"

LENGTH = struct.Struct(">I")
META = struct.Struct(">dd8sI")
"""When it expires and when it is due, or NaN; the id of this write; how many pieces the value is in.

Two lines of the index follow, each after its length. The script puts a deadline in front, by Redis's own clock."""
DEADLINE_BYTES = 8

# ARGV[1] is always the caller's time. Where its clock is behind Redis's, its records live that much longer.
_COMMON = r"""
local DONE, UNMET, BUSY, LAPSED = 0, 1, 2, 3
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local lag = math.max(0, now - ARGV[1])
local stale = {}
local index = nil

local function is_over(meta)
    return meta and struct.unpack('>d', meta) <= now
end

local function unindex(meta)
    local due, expiry = struct.unpack('>I4c0I4c0', meta, 37)
    for _, line in ipairs({due, expiry}) do
        if line ~= '' and index then redis.call('ZREM', index, line)
        elseif line ~= '' then stale[#stale + 1] = line end
    end
end

local function forget_meta(records, names, name)
    local meta = redis.call('HGET', records, '\255' .. name)
    if not meta then return end
    unindex(meta)
    local id, pieces = struct.unpack('>c8I4', meta, 25)
    for number = 0, pieces - 1 do redis.call('HDEL', records, '\254' .. id .. number) end
    redis.call('HDEL', records, '\255' .. name)
    redis.call('ZREM', names, '\255' .. name)
end

local function put(records, names, name, meta, value)
    forget_meta(records, names, name)
    redis.call('HSET', records, name, value)
    redis.call('ZADD', names, 0, name)
    if meta == '' then return end
    redis.call('HSET', records, '\255' .. name, struct.pack('>d', struct.unpack('>d', meta) + lag) .. meta)
    redis.call('ZADD', names, 0, '\255' .. name)
    local due, expiry = struct.unpack('>I4c0I4c0', meta, 29)
    for _, line in ipairs({due, expiry}) do
        if line ~= '' and index then redis.call('ZADD', index, 0, line) end
    end
end

local function drop(records, names)
    -- Whoever reads the index takes out the lines of any more than these.
    for _, field in ipairs(redis.call('ZRANGEBYLEX', names, '[\255', '+', 'LIMIT', 0, 2000)) do
        unindex(redis.call('HGET', records, field))
    end
    redis.call('UNLINK', records, names)
end

local function apply(records, names, batch)
    local at, step, name, meta, value = 1
    while at <= #batch do
        step, name, meta, value, at = struct.unpack('>c1I4c0I4c0I4c0', batch, at)
        if step == 'p' then put(records, names, name, meta, value)
        elseif step == '+' then redis.call('HSET', records, name, value)
        elseif step == 'D' then drop(records, names)
        elseif step == 'd' or is_over(redis.call('HGET', records, '\255' .. name)) then
            forget_meta(records, names, name)
            redis.call('HDEL', records, name)
            redis.call('ZREM', names, name)
        end
    end
end

-- Its first write needs no memory, so a full Redis lets it finish.
local function had_backlog(records, names, backlog)
    if redis.call('EXISTS', backlog) == 0 then return false end
    apply(records, names, redis.call('LPOP', backlog))
    return true
end

local function read(records, name)
    local meta = redis.call('HGET', records, '\255' .. name)
    if is_over(meta) then return false, false end
    return redis.call('HGET', records, name), meta
end
"""

# The next four scripts answer with an outcome, the lines that the caller is to take out of the index, and a result.
_READING = _COMMON + "if had_backlog(KEYS[1], KEYS[2], KEYS[3]) then return {BUSY, stale, 0} end"

# ARGV: the time, and names. The result has a value and a meta for each.
GET = (
    _READING
    + """
local found = {}
for number = 2, #ARGV do
    found[2 * number - 3], found[2 * number - 2] = read(KEYS[1], ARGV[number])
end
return {DONE, stale, found}
"""
)

# The same for records of several owners. KEYS has three for each name.
GET_EACH = (
    _COMMON
    + """
local found = {}
for number = 1, #ARGV - 1 do
    local records, names, backlog = unpack(KEYS, 3 * number - 2, 3 * number)
    if had_backlog(records, names, backlog) then return {BUSY, stale, 0} end
    found[2 * number - 1], found[2 * number] = read(records, ARGV[number + 1])
end
return {DONE, stale, found}
"""
)

# ARGV: the time, a range of names, and the most names and bytes. The result has the last name that was looked at, and
# then a name, a value and a meta for each record.
SCAN = (
    _READING
    + """
local found, room = {false}, tonumber(ARGV[5])
for _, name in ipairs(redis.call('ZRANGEBYLEX', KEYS[2], ARGV[2], ARGV[3], 'LIMIT', 0, ARGV[4])) do
    found[1] = name
    local value, meta = read(KEYS[1], name)
    if value then
        local size = #found
        found[size + 1], found[size + 2], found[size + 3] = name, value, meta
        room = room - #value
        if room <= 0 or (meta and struct.unpack('>I4', meta, 33) > 0) then break end
    end
end
return {DONE, stale, found}
"""
)

# KEYS: each change's three, and one more: the index, or a list of staged batches.
# ARGV: the time; whether it is urgent; what that last key is; each change's expectations, and its batch or, if it is
# staged, how many it has. The result is the number of changes made.
COMMIT = (
    _COMMON
    + r"""
-- Neither of these changes anything. A full Redis refuses the second, and lets a script finish after the first.
if ARGV[2] == '1' then redis.call('ZREM', KEYS[2], '\253') else redis.call('ZADD', KEYS[2], 'XX', 0, '\253') end
if ARGV[3] == 'index' then index = KEYS[#KEYS] end

local function whole(records, value, meta)
    if not meta then return value end
    local id, pieces = struct.unpack('>c8I4', meta, 25)
    for number = 0, pieces - 1 do value = value .. redis.call('HGET', records, '\254' .. id .. number) end
    return value
end

local function is_met(records, expected)
    local at, step, name, _, wanted = 1
    while at <= #expected do
        step, name, _, wanted, at = struct.unpack('>c1I4c0I4c0I4c0', expected, at)
        local value, meta = read(records, name)
        if step == '!' and value then return false end
        if step == '=' then
            local pieces = meta and struct.unpack('>I4', meta, 33) or 0
            if (pieces - 1) * 2 ^ 20 > #wanted or whole(records, value, meta) ~= wanted then return false end
        end
    end
    return true
end

local changes = (#ARGV - 3) / 2
for made = 0, changes - 1 do
    local records, names, backlog = unpack(KEYS, 3 * made + 1, 3 * made + 3)
    local expected, batch = ARGV[2 * made + 4], ARGV[2 * made + 5]
    if had_backlog(records, names, backlog) then return {BUSY, stale, made} end
    if not is_met(records, expected) then return {UNMET, stale, made} end
    if ARGV[3] ~= 'staged' then
        apply(records, names, batch)
    elseif redis.call('LLEN', KEYS[#KEYS]) ~= tonumber(batch) then
        return {LAPSED, stale, made}
    else
        redis.call('RENAME', KEYS[#KEYS], backlog)
        redis.call('PERSIST', backlog)
    end
end
return {DONE, stale, changes}
"""
)

STAGE = "redis.call('RPUSH', KEYS[1], ARGV[1]) redis.call('EXPIRE', KEYS[1], ARGV[2])"
# ARGV: how many lines to add, those lines, and the lines to take out.
INDEX = """
for number = 2, #ARGV do
    if number <= ARGV[1] + 1 then redis.call('ZADD', KEYS[1], 0, ARGV[number])
    else redis.call('ZREM', KEYS[1], ARGV[number]) end
end
"""

# KEYS: the format, and the mark of an unfinished upgrade. It answers with the format that it found, and that mark.
FORMAT = """
local version = tonumber(redis.call('GET', KEYS[1]) or 0)
if version < tonumber(ARGV[1]) then
    redis.call('SET', KEYS[1], ARGV[1])
    if version > 0 then redis.call('SET', KEYS[2], version) end
end
return {version, redis.call('EXISTS', KEYS[2])}
"""
CLAIM = """
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
return 1
"""
RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"
