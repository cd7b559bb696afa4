-- Jobs are indexed by state in sorted sets: the model's, their tenant's and their job set's.
-- A member is a ticket, scored by when its job was submitted. A ticket says which indexes hold it,
-- so that it can be removed once its job has expired.
--
-- Changes gather in memory, and `save_indexes` writes each index with one command.
local STATES = {'queued', 'running', 'succeeded', 'failed', 'cancelled'}
local UNFINISHED, FINISHED = {'running', 'queued'}, {'succeeded', 'failed', 'cancelled'}
-- Finished jobs' tickets, scored by the millisecond at which they expire. A member of EXPIRIES has
-- several, with spaces between them. A failed job's is a member by itself, so that a retry, which
-- uses the ticket again, can take it out. A failed job that is kept with its inputs is in KEPT, and
-- a job that goes with its job set is in neither.
local EXPIRIES, KEPT = TAG .. ':expiries', TAG .. ':kept'
-- What the kept jobs take, as `total`; the `limit` that held when the latest of them failed; and
-- their `share` of Redis's maxmemory, which is 0 if it has none.
local KEPT_BYTES = KEPT .. ':bytes'
-- The indexes that do not expire by themselves for now: see `suspend_index_expiry`.
local LASTING = TAG .. ':lasting'
-- Job sets' names, scored by the millisecond at which each next needs tending.
local SETS = TAG .. ':sets'
local MOST_VALUES = 2000  -- In one command. Lua's `unpack` fails at 8,000.
local TICKETS_PER_EXPIRY = 64

local function job_key(key)
  return TAG .. ':job:' .. key
end

local function set_key(name)
  return TAG .. ':set:' .. name
end

local function is_finished(state)
  return state and state ~= 'queued' and state ~= 'running'
end

local latest_us
-- A unique time in microseconds. Counting up cannot outrun the clock: each job takes longer.
local function next_moment()
  latest_us = latest_us and latest_us + 1 or now_us()
  return latest_us
end

local function ticket_of(key, submitted, tenant, set)
  return key .. ':' .. submitted .. ':' .. (tenant or '') .. ':' .. (set or '')
end

-- The key, the submission's time, the tenant and the job set. The last two may be false.
local function read_ticket(ticket)
  local key, submitted, tenant, set = string.match(ticket, '^([^:]*):(%d+):([^:]*):([^:]*)')
  return key, submitted, tenant ~= '' and tenant, set ~= '' and set
end

local function index_key(state, tenant, set)
  local scope = set and set_key(set) or tenant and TAG .. ':tenant:' .. tenant or TAG
  return scope .. ':index:' .. state
end

-- The changes so far, for each pair of a tenant and a job set. `added` has ZADD's arguments for each
-- state, and `removed` the tickets to look for in each list of states. `results` has the arguments
-- of the commands for the set's results.
local changes = {}
-- For each millisecond, the tickets that are to expire at it.
local expiring = {}
-- The job sets whose jobs have changed.
local changed_sets = {}

local function changes_for(tenant, set)
  local name = tenant and tenant .. ':' .. (set or '') or set or ''  -- No name has a colon.
  local found = changes[name]
  if not found then
    found = {tenant = tenant, set = set, added = {}, removed = {}, results = {}}
    changes[name] = found
  end
  return found
end

local function append(lists, name, first, second)
  local list = lists[name]
  if list then
    local size = #list
    list[size + 1], list[size + 2] = first, second
  else
    lists[name] = {first, second}
  end
end

local function call_in_chunks(command, key, values)
  local count = 0
  for first = 1, #values, MOST_VALUES do
    local last = math.min(#values, first + MOST_VALUES - 1)
    count = count + redis.call(command, key, unpack(values, first, last))
  end
  return count
end

local function first_score(key, ...)
  return tonumber(redis.call('ZRANGE', key, 0, 0, 'WITHSCORES', ...)[2])
end

-- The roles remove expired jobs' tickets. So that nothing is left if no role runs, these indexes of
-- finished jobs, given with their states, also expire by themselves with their last job.
local function expire_with_last_job(states)
  local now = now_ms()
  local plain_ms = math.max(1, (first_score(EXPIRIES, 'REV') or 0) - now)
  local longest_ms = math.max(plain_ms, (first_score(KEPT, 'REV') or 0) - now)
  for index, state in pairs(states) do
    redis.call('PEXPIRE', index, whole(state == 'failed' and longest_ms or plain_ms))
  end
  for _, key in ipairs({EXPIRIES, KEPT, KEPT_BYTES}) do
    redis.call('PEXPIRE', key, whole(longest_ms))
  end
end

-- A job set's expiry is not known in advance, so while there is any set, indexes do not expire.
local function suspend_index_expiry(states)
  for index in pairs(states) do
    if redis.call('EXISTS', index) == 1 then
      redis.call('PERSIST', index)
      redis.call('ZADD', LASTING, 0, index)
    else  -- Or else a model that always has a set would remember every tenant that it ever had.
      redis.call('ZREM', LASTING, index)
    end
  end
  for _, key in ipairs({EXPIRIES, KEPT, KEPT_BYTES}) do
    redis.call('PERSIST', key)
  end
end

-- Once the model has no job sets, lets some of its indexes expire again. Returns whether more remain.
local function restore_index_expiry()
  local indexes = redis.call('EXISTS', SETS) == 0 and redis.call('ZRANGE', LASTING, 0, 255) or {}
  local states = {}
  for _, index in ipairs(indexes) do
    states[index] = string.match(index, '%a+$')
  end
  if indexes[1] then
    expire_with_last_job(states)
    redis.call('ZREM', LASTING, unpack(indexes))
  end
  return indexes[256]
end

-- Writes one pair's changes to the indexes of the model, of the tenant or of the job set. Removals
-- come first. A set's counts follow what it really gains and loses, so a repeat adds nothing.
local function write_changes(found, tenant, set, finished)
  local function write(command, state, values, sign)
    local index = index_key(state, tenant, set)
    local count = call_in_chunks(command, index, values)
    if set and count > 0 then
      redis.call('HINCRBY', set_key(set), state, sign * count)
    elseif not set and is_finished(state) then
      finished[index] = state
    end
    return count
  end

  for states, tickets in pairs(found.removed) do
    local left = #tickets
    for _, state in ipairs(states) do
      left = left > 0 and left - write('ZREM', state, tickets, -1) or 0
    end
  end
  for state, values in pairs(found.added) do
    write('ZADD', state, values, 1)
  end
end

local function save_indexes()
  local finished = {}
  for _, found in pairs(changes) do
    write_changes(found, false, false, finished)
    if found.tenant then
      write_changes(found, found.tenant, false, finished)
    end
    if found.set then
      write_changes(found, false, found.set, finished)
      for command, values in pairs(found.results) do
        call_in_chunks(command, set_key(found.set) .. ':results', values)
      end
      changed_sets[found.set] = true
    end
  end
  for due_ms, tickets in pairs(expiring) do
    for first = 1, #tickets, TICKETS_PER_EXPIRY do
      local last = math.min(#tickets, first + TICKETS_PER_EXPIRY - 1)
      redis.call('ZADD', EXPIRIES, whole(due_ms), table.concat(tickets, ' ', first, last))
    end
  end
  changes, expiring = {}, {}
  if next(finished) and redis.call('EXISTS', SETS) == 1 then
    suspend_index_expiry(finished)
  elseif next(finished) then
    expire_with_last_job(finished)
  end
end
