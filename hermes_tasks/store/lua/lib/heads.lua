-- What Redis knows of a session's head: its latest save in the snapshot store.
--
-- The head itself is in that store. These fields of the workspace's record mirror it, so that calls can be
-- routed, and so that a session whose files are local can start while the store is down:
--
--   store       The id of the store that has the head, or that will have the first one.
--   head        The head's generation. It is missing until one has been written.
--   generation  The highest generation that has been issued or seen.
--   writer      The environment that was reserved last. Only it may move the head.
--   live        The place whose copy continues from the head. It is empty if there is none, and missing as
--               long as no worker has looked in the store.
--   portable    Set if any worker with the store can start the session: to `files` if the head has the
--               workspace's files, or to `empty` if none have been saved.
--   saved       When the head's contents began to be read.
--   used        When a call last started in the environment, unless all that it did has been saved.
--   emptied     Equal to `used` if the last environment left the live copy empty, and could not save that.
--   ended       When an environment last saved its shells and its home folder at its end.
--   untold      The time of the save from which the session has resumed with a loss, until it has been told.
--   left_unsaved  Set if the session went to a borrowed folder while `used` was set, which then stays so.
--   snapshots   The id of the store that has the session's snapshots, if it has ever had any.

local function read_head(root)
  return read_fields(key('workspace', root), 'store', 'head', 'generation', 'writer', 'live', 'portable',
    'saved', 'used', 'ended', 'untold', 'snapshots')
end

-- Return whether the snapshot store has something of the session's, so that its record must stay.
local function is_in_store(head)
  return head.head or head.snapshots
end

-- Note that a call is about to run in the root's environment.
local function mark_unsaved(root)
  if redis.call('HEXISTS', key('workspace', root), 'writer') == 1 then
    redis.call('HSET', key('workspace', root), 'used', now)
  end
end

-- Return a generation that is higher than all earlier ones, even if Redis's clock has gone back.
local function issue_generation(root, head)
  local generation = string.format('%.0f', math.max(next_token(), (head.generation or 0) + 1))
  redis.call('HSET', key('workspace', root), 'generation', generation)
  return generation
end

-- Return whether a worker may move the head. `writer` is the environment in which it reads the files or, if
-- it uses a temporary guest, the writer that it saw before it began.
local function may_move_head(lease, head, writer)
  local holder = read_field(key('environment', writer), 'holder')
  return redis.call('EXISTS', key('lease', lease)) == 1 and (head.writer or '') == writer
    and (holder or lease) == lease
end
