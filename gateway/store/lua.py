"""The scripts of the Redis store."""

# KEYS are a session's: its record, its tape, its values, and the pieces of values that an unfinished append has added.
SWAP = """
local old_stamp, uid, stamp, record = unpack(ARGV)
if (redis.call('HGET', KEYS[1], 'stamp') or '') ~= old_stamp then return 0 end
if redis.call('HGET', KEYS[1], 'uid') ~= uid then
    redis.call('UNLINK', unpack(KEYS))
    if uid == '' then return 1 end
    redis.call('HSET', KEYS[1], 'uid', uid, 'last_entry', 0, 'last_active', ARGV[5], 'tokens_spent', ARGV[6])
end
redis.call('HSET', KEYS[1], 'stamp', stamp, 'record', record)
return 1
"""
TOUCH = """
if redis.call('HGET', KEYS[1], 'uid') ~= ARGV[1] then return 0 end
redis.call('HSET', KEYS[1], 'last_active', ARGV[2])
redis.call('HINCRBY', KEYS[1], 'tokens_spent', ARGV[3])
return 1
"""
_UNDO = """
local function undo(last_entry)
    if last_entry == '0' then redis.call('UNLINK', KEYS[2]) else redis.call('LTRIM', KEYS[2], 0, last_entry - 1) end
    for _, piece in ipairs(redis.call('LRANGE', KEYS[4], 0, -1)) do redis.call('HDEL', KEYS[3], piece) end
    redis.call('DEL', KEYS[4])
end
"""
# A large append takes several commands. Nobody reads what they add until the last one moves `last_entry`, and a
# writer that finds another's unfinished work undoes it.
APPEND = (
    _UNDO
    + """
local uid, last_entry, writer, step, steps, now, tokens, piece = unpack(ARGV, 1, 8)
local held = redis.call('HMGET', KEYS[1], 'uid', 'last_entry', 'writer')
if held[1] ~= uid or held[2] ~= last_entry or (step ~= '1' and held[3] ~= writer) then return 0 end
if redis.call('LLEN', KEYS[2]) < tonumber(last_entry) then return -1 end
redis.call('HSET', KEYS[1], 'writer', writer)
if step == '1' and held[3] then undo(last_entry) end
if piece == '' then
    redis.call('RPUSH', KEYS[2], unpack(ARGV, 9))
elseif redis.call('HSETNX', KEYS[3], piece, ARGV[9]) == 1 then
    redis.call('RPUSH', KEYS[4], piece)
end
if step == steps then
    redis.call('HSET', KEYS[1], 'last_entry', redis.call('LLEN', KEYS[2]), 'last_active', now)
    redis.call('HINCRBY', KEYS[1], 'tokens_spent', tokens)
    redis.call('HDEL', KEYS[1], 'writer')
    if redis.call('DEL', KEYS[4]) == 1 then redis.call('HSET', KEYS[1], 'has_values', 1) end
end
return 1
"""
)
ABANDON = (
    _UNDO
    + """
if redis.call('HGET', KEYS[1], 'writer') ~= ARGV[1] then return end
undo(redis.call('HGET', KEYS[1], 'last_entry'))
redis.call('HDEL', KEYS[1], 'writer')
"""
)
ENTRIES = """
local held = redis.call('HMGET', KEYS[1], 'uid', 'last_entry')
local rows, room = {}, tonumber(ARGV[4])
if held[1] ~= ARGV[1] then return {0, rows} end
for index = tonumber(ARGV[2]), math.min(ARGV[2] + ARGV[3], tonumber(held[2])) - 1 do
    local row = redis.call('LINDEX', KEYS[2], index)
    if not row then break end
    room = room - #row
    if room < 0 and #rows > 0 then return {1, rows} end
    rows[#rows + 1] = row
end
return {0, rows}
"""
IS_INTACT = """
local held = redis.call('HMGET', KEYS[1], 'uid', 'last_entry', 'has_values')
if held[1] ~= ARGV[1] then return true end
return redis.call('LLEN', KEYS[2]) >= tonumber(held[2]) and (not held[3] or redis.call('EXISTS', KEYS[3]) == 1)
"""
INDEX = """
redis.call('ZADD', KEYS[1], 0, ARGV[1])
if ARGV[2] ~= '' then redis.call('ZADD', KEYS[2], ARGV[2], ARGV[1]) end
"""
INDEX_AS_GONE = "redis.call('ZADD', KEYS[3], 0, ARGV[1]) redis.call('ZREM', KEYS[1], ARGV[1])"
UNINDEX = "for _, index in ipairs(KEYS) do redis.call('ZREM', index, ARGV[1]) end"
UPGRADE = """
local version = tonumber(redis.call('GET', KEYS[1]) or 0)
if version < tonumber(ARGV[1]) then redis.call('SET', KEYS[1], ARGV[1]) end
return version
"""
JOIN_GROUP = """
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', ARGV[3])
redis.call('ZADD', KEYS[1], ARGV[2], ARGV[1])
redis.call('PEXPIREAT', KEYS[1], redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2])
"""
SET_NOTE = """
if ARGV[3] == '1' and redis.call('EXISTS', KEYS[1]) == 1 then return {0, ''} end
local replaced = redis.call('GETRANGE', KEYS[1], 0, 99)
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return {1, replaced}
"""
DELETE_NOTE = "local deleted = redis.call('GETRANGE', KEYS[1], 0, 99) redis.call('UNLINK', KEYS[1]) return deleted"
ADD_PIECE = "redis.call('RPUSH', KEYS[1], ARGV[1]) redis.call('PEXPIRE', KEYS[1], ARGV[2])"
CLAIM = """
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
return 1
"""
RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"
