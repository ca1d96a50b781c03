-- The whole Redis store: each operation is one run of this script. Times are the server's, so replicas agree.
-- ARGV: the operation; the caller's configured ttl, max_size and max_bytes; "1" if it has missed an ending; the counts
-- that it has gathered, as JSON or ""; then the operation's own arguments. Tags come as one text, with spaces between.
-- A stamp has more digits than Lua writes, so it is kept as text.

local entries = KEYS[1] -- hash: "value ID" and "about ID", and "bytes" in all
local sizes = KEYS[2] -- hash: "size TOOL" and "bytes TOOL"
local by_use = KEYS[3] -- sorted set of ids, by the time of last use
local by_expiry = KEYS[4] -- sorted set of ids, by the time of expiry
local by_group = KEYS[5] -- sorted set of a group followed by an id, in which those of one group lie together
local state = KEYS[6] -- hash: "clock", "floor" (no earlier stamp is current), "swept", "members" and "holds TAG"
local ended = KEYS[7] -- sorted set of tags, by the clock at their last ending. It always has "", so that it exists.
local traces = KEYS[8] -- hash: "gone ID" is a reason and a result's digest; "latest QUESTION" is an id
local older_traces = KEYS[9]
local counts = KEYS[10] -- hash: "hits TOOL" and the like
local limits = KEYS[11] -- hash: the limits that were set at run time, which win over the configured ones
local contents = {entries, sizes, by_use, by_expiry, by_group}

local DAY_MS, MOST_SWEPT, ID_LENGTH = 86400000, 1000, 32

local call = redis.call
local time = call('TIME')
local now_us = time[1] * 1e6 + time[2]
local now_ms = math.floor(now_us / 1000)

local function whole(number) return string.format('%.0f', number) end

local function words(text)
  local found = {}
  for word in string.gmatch(text, '%S+') do found[#found + 1] = word end
  return found
end

local function read_table(field)
  return cjson.decode(call('HGET', state, field) or '{}')
end

local function write_table(field, value)
  if next(value) then call('HSET', state, field, cjson.encode(value)) else call('HDEL', state, field) end
end

local function count(tool, name, amount)
  if amount > 0 then call('HINCRBY', counts, name .. ' ' .. tool, whole(amount)) end
end

local limit
local function read_limits()
  local set = call('HMGET', limits, 'ttl', 'max_size', 'max_bytes')
  limit = {ttl = set[1] or ARGV[2], max_size = set[2] or ARGV[3], max_bytes = set[3] or ARGV[4]}
end

-- The clock

local clock, floor

local function keep_clock_for(ms)
  if call('PTTL', state) < ms then
    for _, key in ipairs({state, ended}) do call('PEXPIREAT', key, whole(now_ms + ms)) end
  end
end

-- A new clock begins at the time, and so above every stamp of one that Redis has lost.
local function start_clock()
  if clock then return end
  clock, floor = now_us, now_us
  call('HSET', state, 'clock', whole(clock), 'floor', whole(floor))
  call('ZADD', ended, '+inf', '')
end

local function use_clock()
  start_clock()
  keep_clock_for(DAY_MS)
end

local function tick()
  use_clock()
  clock = call('HINCRBY', state, 'clock', 1)
end

local function end_everything()
  tick()
  floor = clock
  call('HSET', state, 'floor', whole(floor))
end

-- Holds that have lapsed are forgotten.
local function is_held(tag, holder, until_ms)
  local holds = read_table('holds ' .. tag)
  if holder then holds[holder] = until_ms end
  if not next(holds) then return false end
  for name, lapses in pairs(holds) do
    if lapses <= now_ms then holds[name] = nil end
  end
  write_table('holds ' .. tag, holds)
  return next(holds) ~= nil
end

local function stamp_of(tags)
  for _, tag in ipairs(tags) do
    if is_held(tag) then return -1 end
  end
  return clock
end

local function is_current(tags, stamp)
  stamp = tonumber(stamp)
  if not clock or stamp < floor or stamp > clock then return false end
  if stamp == clock then return true end
  for _, tag in ipairs(tags) do
    if tonumber(call('ZSCORE', ended, tag) or 0) > stamp then return false end
  end
  return true
end

local function end_tags(tags, holder, ms)
  tick()
  for _, tag in ipairs(tags) do
    call('ZADD', ended, whole(clock), tag)
    if holder then is_held(tag, holder, now_ms + ms) end
  end
  for _ = MOST_TAGS + 2, call('ZCARD', ended) do
    local oldest = call('ZPOPMIN', ended)
    floor = math.max(floor, tonumber(oldest[2]))
    call('HSET', state, 'floor', whole(floor))
    is_held(oldest[1])
  end
end

-- A process that is overdue may have made a write that we have not heard of. Nothing is served until it is back, or
-- until it is given up and every entry ends.
local function is_anyone_overdue(me)
  local members = read_table('members')
  local overdue, changed = false, false
  for name, member in pairs(members) do
    if name ~= me and member.due <= now_ms then
      if not member.missed then member.missed, changed = now_ms, true end
      if now_ms - member.missed >= ABSENT_MS then
        members[name], changed = nil, true
        end_everything()
      else
        overdue = true
      end
    end
  end
  if changed then write_table('members', members) end
  return overdue
end

-- Traces

local function trace(field)
  return call('HGET', traces, field) or call('HGET', older_traces, field)
end

local function leave_trace(field, value)
  if call('HLEN', traces) >= MOST_TRACES then call('RENAME', traces, older_traces) end
  call('HSET', traces, field, value)
  call('PEXPIRE', traces, DAY_MS)
end

-- Entries

local function about(id)
  local text = call('HGET', entries, 'about ' .. id)
  return text and cjson.decode(text)
end

local function milliseconds(seconds) return math.ceil(math.min(tonumber(seconds), 1e9) * 1000) end

local function fresh_until(entry)
  return entry.stored_ms + math.min(milliseconds(entry.ttl or limit.ttl), milliseconds(entry.fresh_for or 1e9))
end

local function kept_until(entry)
  if entry.etag and tonumber(entry.ttl or limit.ttl) > 0 then return fresh_until(entry) + REVALIDATE_MS end
  return fresh_until(entry)
end

local function account(entry, sign)
  call('HINCRBY', sizes, 'size ' .. entry.tool, sign)
  call('HINCRBY', sizes, 'bytes ' .. entry.tool, sign * entry.bytes)
  call('HINCRBY', entries, 'bytes', sign * entry.bytes)
end

local function drop(id, why)
  local entry = about(id)
  if not entry then return end
  call('HDEL', entries, 'value ' .. id, 'about ' .. id)
  account(entry, -1)
  call('ZREM', by_use, id)
  call('ZREM', by_expiry, id)
  for _, group in ipairs(entry.groups) do call('ZREM', by_group, group .. id) end
  if call('EXISTS', by_use) == 0 then call('UNLINK', unpack(contents)) end
  if not is_current(entry.tags, entry.stamp) then why = 'invalidated' end
  if why == 'evicted' then count(entry.tool, 'evictions', 1) end
  leave_trace('gone ' .. id, why .. ' ' .. (entry.result_digest or ''))
  return 1
end

local function drop_expired()
  for _, id in ipairs(call('ZRANGEBYSCORE', by_expiry, '-inf', now_ms)) do drop(id, 'expired') end
end

local function members_of(group, most)
  local ids = call('ZRANGEBYLEX', by_group, '[' .. group, '(' .. group .. '~', 'LIMIT', 0, most)
  for index, member in ipairs(ids) do ids[index] = string.sub(member, -ID_LENGTH) end
  return ids
end

-- Evict down to the limits, and have Redis remove what is left when the last entry expires.
local function trim()
  while call('ZCARD', by_use) > tonumber(limit.max_size)
    or tonumber(call('HGET', entries, 'bytes') or 0) > tonumber(limit.max_bytes) do
    drop(call('ZRANGE', by_use, 0, 0)[1], 'evicted')
  end
  local last = tonumber(call('ZRANGE', by_expiry, -1, -1, 'WITHSCORES')[2])
  if last then
    for _, key in ipairs(contents) do call('PEXPIREAT', key, last) end
    keep_clock_for(last - now_ms)
  end
end

local function shown(entry, value)
  return {cjson.encode(entry), value, now_ms - entry.stored_ms}
end

local operations = {}

function operations.flush() end

-- The reply is a `Lookup`.
function operations.get(me, tool, question, id, tags, is_use, afresh)
  use_clock()
  tags = words(tags)
  if is_anyone_overdue(me) then return {-1, 'invalidated'} end
  local stamp, entry = stamp_of(tags), about(id)
  if entry and (afresh == '1' or not is_current(tags, entry.stamp)) then
    drop(id, 'invalidated')
    return {stamp, 'invalidated'}
  end
  if entry then
    local value = call('HGET', entries, 'value ' .. id)
    if fresh_until(entry) <= now_ms then return {stamp, 'expired', shown(entry, value), entry.result_digest} end
    if is_use == '1' then
      call('ZADD', by_use, now_us, id)
      count(tool, 'hits', 1)
      count(tool, 'saved_us', entry.cost_us or 0)
      if entry.prefetched and not entry.hits then
        count(tool, 'prefetches_used', 1)
        count(tool, 'prefetch_saved_us', entry.cost_us or 0)
      end
      entry.hits = (entry.hits or 0) + 1
      call('HSET', entries, 'about ' .. id, cjson.encode(entry))
    end
    return {stamp, false, shown(entry, value)}
  end
  local gone = trace('gone ' .. id)
  if gone then
    gone = words(gone)
    return {stamp, gone[1], false, gone[2]}
  end
  local neighbour = about(trace('latest ' .. question) or '')
  if neighbour and fresh_until(neighbour) > now_ms and is_current(neighbour.tags, neighbour.stamp) then
    return {stamp, 'scope', false, false, cjson.encode(neighbour)}
  end
  return {stamp, 'new'}
end

function operations.is_current(me, tags, stamp)
  return not is_anyone_overdue(me) and is_current(words(tags), stamp)
end

-- A value that is too large to send comes as "".
function operations.put(id, description, value, stamp)
  local entry = cjson.decode(description)
  if stamp == '' then
    start_clock()
    stamp = whole(stamp_of(entry.tags))
  end
  if not is_current(entry.tags, stamp) then return leave_trace('gone ' .. id, 'invalidated') end
  drop(id, 'expired')
  entry.bytes, entry.stored_ms, entry.stamp = #value, now_ms, stamp
  if value == '' or entry.bytes > tonumber(limit.max_bytes) then return leave_trace('gone ' .. id, 'evicted') end
  if entry.result_digest then -- Redis removes the last entries to expire by itself, so this is their trace
    leave_trace('gone ' .. id, 'expired ' .. entry.result_digest)
    leave_trace('latest ' .. entry.question, id)
  end
  if kept_until(entry) <= now_ms then return end
  call('HSET', entries, 'value ' .. id, value, 'about ' .. id, cjson.encode(entry))
  account(entry, 1)
  call('ZADD', by_use, now_us, id)
  call('ZADD', by_expiry, kept_until(entry), id)
  for _, group in ipairs(entry.groups) do call('ZADD', by_group, 0, group .. id) end
  trim()
end

operations['end'] = function(me, tags, holder, ms)
  end_tags(words(tags), holder ~= '' and holder or nil, tonumber(ms))
  local members = read_table('members')
  if members[me] then
    members[me].endings = members[me].endings + 1
    write_table('members', members)
  end
end

-- A process promises to be back by `due`. If it has made more endings than we know of, Redis has lost some, as when
-- it starts from a snapshot or a replica takes over. The reply is the time.
function operations.check_in(me, due, endings)
  use_clock()
  local members = read_table('members')
  local member = members[me] or {due = 0, endings = 0}
  if member.endings < tonumber(endings) then
    member.endings = tonumber(endings)
    end_everything()
  end
  if tonumber(due) > member.due then member.due, member.missed = tonumber(due), nil end
  if member.due > 0 then
    members[me] = member
    write_table('members', members)
  end
  is_anyone_overdue(me)
  return now_ms
end

function operations.leave(me)
  local members = read_table('members')
  members[me] = nil
  write_table('members', members)
end

function operations.drop(group)
  if not group then
    end_everything()
    call('UNLINK', unpack(contents))
    return call('UNLINK', traces, older_traces)
  end
  end_tags({group})
  for _, id in ipairs(members_of(group, -1)) do drop(id, 'invalidated') end
end

function operations.remove(id)
  return drop(id, 'invalidated')
end

function operations.entries(group, most, value_bytes)
  local found = {}
  for _, id in ipairs(members_of(group, MOST_SWEPT)) do
    local entry = about(id)
    if #found < tonumber(most) and is_current(entry.tags, entry.stamp) then
      local value = string.sub(call('HGET', entries, 'value ' .. id), 1, tonumber(value_bytes))
      found[#found + 1] = {id, shown(entry, value), entry.bytes}
    end
  end
  return found
end

function operations.set_limit(name, value)
  call('HSET', limits, name, value)
  read_limits()
  if name == 'ttl' then
    for _, id in ipairs(call('ZRANGE', by_use, 0, -1)) do call('ZADD', by_expiry, kept_until(about(id)), id) end
    drop_expired()
  end
  trim()
end

function operations.report()
  if clock and call('HGET', state, 'swept') ~= whole(clock) then
    for _, id in ipairs(call('ZRANGE', by_use, 0, MOST_SWEPT - 1)) do
      local entry = about(id)
      if not is_current(entry.tags, entry.stamp) then drop(id, 'invalidated') end
    end
    call('HSET', state, 'swept', whole(clock))
  end
  return {limit.ttl, limit.max_size, limit.max_bytes, call('HGETALL', counts), call('HGETALL', sizes)}
end

-- A Redis that is short of memory may have evicted any key. The contents stand or fall together, and with the clock.
if call('EXISTS', state, ended) == 2 then
  local read = call('HMGET', state, 'clock', 'floor')
  clock, floor = tonumber(read[1]), tonumber(read[2])
elseif call('EXISTS', state, ended) == 1 then
  call('UNLINK', state, ended)
end
local existing = call('EXISTS', unpack(contents))
if existing > 0 and (existing < #contents or not clock) then call('UNLINK', unpack(contents)) end

read_limits()
if ARGV[5] == '1' then end_everything() end
if ARGV[6] ~= '' then
  for field, amount in pairs(cjson.decode(ARGV[6])) do call('HINCRBY', counts, field, whole(amount)) end
end
drop_expired()
return operations[ARGV[1]](unpack(ARGV, 7))
