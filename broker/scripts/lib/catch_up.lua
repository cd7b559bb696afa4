-- The scripts of release 0.1.0 start and end jobs without updating the indexes. These functions
-- compare the indexes of unfinished jobs with the records, and do what such a script has left undone.
-- include: jobs

-- How many tickets of an index are checked: first the oldest, and then a short or a long stretch.
local FIRST_LOOK, SHORT_LOOK, LONG_LOOK = 16, 32, 128

-- Moves a ticket to the index of its job's real state. Returns whether it was in the wrong one.
local function catch_up_with(ticket, indexed_as)
  local key, submitted = read_ticket(ticket)
  local record = job_key(key)
  local state, stored, count = unpack(redis.pcall('HMGET', record, 'state', 'submitted', 'count'))
  if stored ~= submitted then  -- It has expired, and nothing tells how it ended.
    unfile(ticket, UNFINISHED)
  elseif state == indexed_as then
    return false
  elseif not is_finished(state) then
    refile(read_job(key), state)
  else
    local job = read_job(key)
    local finished = time_of_ending(job)
    local last = state ~= 'succeeded' and redis.call('HGET', record, whole(count - 1))
    redis.call('HSET', record, 'finished', finished)
    redis.call('PERSIST', record)
    local response = last or redis.call('HGET', record, 'error') or ''
    file_ending(job, record, state, finished, response)
  end
  return true
end

-- Repairs up to `count` tickets after this score. Returns how many were wrong, and the score to go
-- on from, or nil at the end of the index.
local function repair_tickets_after(index, state, after, count)
  local tickets = redis.call('ZRANGE', index, '(' .. after, '+inf', 'BYSCORE', 'LIMIT', 0, count)
  local wrong = 0
  for _, ticket in ipairs(tickets) do
    wrong = wrong + (catch_up_with(ticket, state) and 1 or 0)
  end
  save_indexes()
  return wrong, tickets[count] and select(2, read_ticket(tickets[count]))
end

-- Checks the oldest jobs, which are the likeliest to have run. Then checks `round_step` more, from
-- where the last call stopped; or if any was wrong, a long stretch right after the oldest.
-- Returns whether so many were wrong that the caller should call again.
local function catch_up(set, round_step)
  local is_behind = false
  for _, state in ipairs({'running', 'queued'}) do
    local index = index_key(state, false, set)
    local wrong, after = repair_tickets_after(index, state, 0, FIRST_LOOK)
    if after then
      local round = index .. ':round'
      local from = wrong == 0 and redis.call('GET', round) or after
      local more, next_after = repair_tickets_after(
        index, state, from, wrong == 0 and round_step or LONG_LOOK)
      wrong = wrong + more
      if next_after then
        redis.call('SET', round, next_after, 'EX', 10)
      else
        redis.call('DEL', round)
      end
    else
      redis.call('DEL', index .. ':round')
    end
    is_behind = is_behind or wrong >= FIRST_LOOK
  end
  return is_behind
end
