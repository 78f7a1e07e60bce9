-- uses: session_tree epoch migration
-- Creates a session, or adds selections to one, which can only narrow it. `token` tells it from an earlier
-- session of the same name. Gives nothing for a child whose parent is gone, and 'older' if the workers are.
local session, new = ARGV[2], cjson.decode(ARGV[3])
local record = key('session', session)

if has_older_worker() then
  return 'older'
end
if new.parent and not lineage(new.parent) then
  return false
end
local is_new = not read_field(record, 'token')
if is_new then
  refuse_if_full()
  redis.call('HSET', record, 'format', FORMAT, 'profile', new.profile, 'name', new.name, 'token', new.token)
  redis.call('HSET', record, new.parent and 'parent' or 'secret', new.parent or new.secret)
  if not new.asked_now then -- so that its next call has a notice
    redis.call('HSET', record, 'seen', 'forgotten')
  end
end
if new.parent then
  redis.call('SADD', key('session', new.parent, 'children'), session)
end
for _, name in ipairs({'cwd', 'image'}) do
  if new[name] and (is_new or new.asked_now) then
    redis.call('HSET', record, name, new[name])
  end
end
local selections = read_field(record, 'selections') or '\n'
local function has(selection)
  return string.find(selections, '\n' .. selection .. '\n', 1, true)
end
if new.asked_now and not is_new and not has(new.selections[1]) then
  new.selections = {new.if_resumed}
end
for _, selection in ipairs(new.selections) do
  if not has(selection) then
    selections = selections .. selection .. '\n'
  end
end
redis.call('HSET', record, 'selections', selections)
local chain = lineage(session)
prolong(chain)
local overrides = read_fields(record, 'cwd', 'image')
return {chain[1].token, all_selections(chain), overrides.cwd, overrides.image, epoch(), now,
  read_field(key('session', chain[#chain].key), 'gateway_digest')}
