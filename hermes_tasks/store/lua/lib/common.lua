-- Stands before every script. ARGV[1] is the namespace, and every key below starts with `<namespace>:`.
--
--   call:<id>                hash    a call's record; `state` goes queued, running, done, and never back
--   call:<id>:events         stream  what has happened so far
--   call:<id>:result         string  a finished call's result, and the events that its stream no longer has
--   <stream>:watchers        set     channels of clients to ring once, at the stream's next entry
--   call:<id>:waiters        set     channels of clients to ring once, with the result
--   call:<id>:audited        hash    it and its nested calls -> the facts of their starts, or nothing once ended
--   call:<id>:asking         set     its open approval requests and errands; likewise profile:<name>:asking
--   errand:<id>              hash    a call of a gateway tool, on its way to the gateway and back
--   approval:<id>            hash    a request, under the id of the call that waits, and then its answer
--   approvals                zset    the open ones, by when they expire
--   grants                   hash    what has been approved for a session or a profile
--   proposal:<id>            hash    a call that has not run, and which call has applied it
--   audit:<profile>          stream  each call's start and end, capped; the set `audited` names the profiles
--   queued                   zset    calls not yet claimed, by when each is to be looked at again
--   recent                   list    the newest calls, capped
--   key:<digest>             string  the call that an idempotency key stands for
--   session:<key>            hash    its scope and its parent; a root has the overrides, the owner (a lease),
--                                    the current environment, and its gateway tools
--   session:<key>:children   set     the sessions that it has delegated to
--   session:<key>:calls      set     a root's unfinished calls, and its descendants'
--   session:<key>:events     stream  its background processes' events, capped
--   session:<key>:processes  zset    those that have ended, each in the strings session:<key>:process:<id> and its :log
--   session:<key>:seen_files  hash   while a root has no environment: shell -> the versions of files that it last saw
--   results:<key>            zset    a root's ledger: what it and its descendants have stored, by when that expires;
--                                    likewise :droppable and :unread, and the hash :bytes has the sizes
--   stored:<profile>         zset    each root's bytes in its ledger, and `*`: their sum
--   expiring                 zset    "<profile> <key>" of each ledger, by when its next entry expires
--   limits                   hash    profile -> its limits, and its sessions'
--   <scope>:admitted         set     calls that count as concurrent; a scope is session:<key> or profile:<name>
--   <scope>:waiting          zset    calls that wait for their turn, by arrival
--   <scope>:arrivals         list    when its latest calls came, if it has a rate
--   profile:<name>:turns     zset    sessions with a call that waits for room in the profile, by since when
--   <scope>:large            hash    unfinished call -> the size of its arguments, if they are large
--   profile:<name>:environments  zset  those that count against its limit, by the earliest that each can expire
--   profile:<name>:failures  hash    code -> how many calls the fleet has failed, counted from the audit
--   lock:<key>               string  held while a root's environment is made or ended
--   environment:<id>         hash    where it is, what it was made with, and which lease holds it
--   processes:<id>           hash    the background processes that run in that environment
--   spare:<id>               string  there while a worker keeps that environment in a warm pool
--   environments             zset    all of them, by when a sweep is to look at each
--   workspaces               zset    persistent workspaces, by when their retention ends
--   workspace:<key>          hash    which places hold a root's files, whether or not its session is open
--   unlocated                zset    workspaces from format 1 that no worker has reported yet
--   unreported:<profile>     hash    each of its workers in format 1 -> 1 until it has reported
--   deleted:<key>            string  when a root was last deleted
--   place:<place>            hash    the epoch in which its workspaces were listed, and its earlier identity
--   place:<place>:work       hash    workspace -> "measure", or "remove <environment>"
--   place:<place>:urgent     set     those of them that someone is waiting for
--   scan:<place>             string  there while a place need not be searched for leftovers again
--   leases                   zset    every worker's lease, by when it lapses
--   lease:<id>               hash    the worker's name, queue, profiles and offers
--   lease:<id>:calls         set     the calls that it is running
--   serving:<profile>        hash    lease -> "<backend> <destination> <place>"
--   seats:<profile>          hash    seat -> where its worker last served the profile
--   awaited:<kind>:<name>    string  there while calls wait for a stopping worker's successor (`profile`, `place`),
--                                    for a place's `listing` or `measuring`, or for the `fleet` to come back after a wipe
--   offers                   hash    profile -> its tools and toolsets
--   pulse                    hash    when anyone last looked for dead workers, and since when without a gap; beat's tick
--   broker                   hash    the epoch, the server that was last seen in it, and the format migrated to
--
-- Celery's queues are the lists `<namespace>.<profile>.<backend>` and `<namespace>.worker.<name>.<instance>`.
-- A worker's queue names its channel too. A transfer has no key, only the channels `transfer:<id>:client` and
-- `transfer:<id>:worker`. Times are milliseconds on Redis's clock.

local UNFINISHED_TTL, RESULT_TTL, SESSION_TTL, BRIEF_TTL = 24 * 3600, 3600, 30 * 24 * 3600, 60

local namespace = ARGV[1]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Runs when the script has returned.
local function epilogue() end

local function key(...)
  return namespace .. ':' .. table.concat({...}, ':')
end

-- Microseconds: larger than any drawn before, even after a wipe.
local function next_token()
  return clock[1] .. string.format('%06d', clock[2])
end

-- The only way to read a record, so that one of a later version stops the script instead of being misread.
local function read_fields(name, ...)
  local names, values, record = {...}, redis.call('HMGET', name, 'format', ...), {}
  if values[1] and tonumber(values[1]) > FORMAT then
    error({err = 'NEWER ' .. name .. ' ' .. values[1]})
  end
  for index, field_name in ipairs(names) do
    record[field_name] = values[index + 1]
  end
  return record
end

local function read_field(name, field_name)
  return read_fields(name, field_name)[field_name]
end

-- For work on others' records, which must hold up nothing else. One that is too new is left to a later version,
-- and any other error is logged.
local function skip_newer_format(step, ...)
  local is_readable, done, outcome = pcall(isolated, step, ...)
  if is_readable then
    return done, outcome
  end
  local message = type(done) == 'table' and done.err or done
  if not string.find(message, '^NEWER ') then
    error({err = message})
  end
  return false
end

-- For the places where new work comes in. Work that has been accepted may take Redis past its `maxmemory`.
local function refuse_if_full()
  if IS_FULL then
    error({err = 'OOM it is full'})
  end
end

local function write_with_ttl(command, name, ttl, ...)
  local reply = redis.call(command, name, ...)
  redis.call('EXPIRE', name, ttl)
  return reply
end

-- Says whether anyone heard.
local function notify(listeners, message)
  local channels, heard = redis.call('SMEMBERS', listeners), 0
  for _, channel in ipairs(channels) do
    heard = heard + redis.call('PUBLISH', channel, message)
  end
  if #channels > 0 then
    redis.call('DEL', listeners)
  end
  return heard > 0
end

local function emit(stream, ttl, kind, data)
  write_with_ttl('XADD', stream, ttl, '*', 'type', kind, 'data', data)
  notify(stream .. ':watchers', stream)
end
