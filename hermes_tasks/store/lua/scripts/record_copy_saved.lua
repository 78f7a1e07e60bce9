-- Record that the head has all the files of the live copy, which has no environment.
---@uses placement
---@param place string
---@param root string
---@param writer string  See `may_move_head`.
---@return Nothing.

local head, record_key = read_head(root), key('workspace', root)
if (head.writer or '') == writer and head.live == place then
  if head.used and tonumber(head.used) > tonumber(head.ended or 0) then
    -- The last environment did not save its shells at its end, and its successor is to be told so.
    redis.call('HSET', record_key, 'ended', -1)
  end
  redis.call('HDEL', record_key, 'used')
  -- In format 1 the session's own record tied it to the place.
  local session = read_fields(key('session', root), 'place', 'borrowed', 'environment')
  if session.place == place and (session.borrowed or '') == '' and not session.environment then
    redis.call('HDEL', key('session', root), 'place', 'destination', 'borrowed')
    redis.call('HSETNX', record_key, 'last', place .. ' ')
  end
end
