-- uses: processes
-- A background process has started or ended.
local step, environment, shell, id, data, event, log = unpack(ARGV, 2)
local running = key('processes', environment)
local MAX_RUNNING = 1024 -- of an environment's sessions together, whatever its guest claims

if step == 'ended' then
  redis.call('HDEL', running, id)
  end_process(shell, id, data, event ~= '' and event, log)
elseif redis.call('EXISTS', key('environment', environment)) == 1 then
  if redis.call('HLEN', running) < MAX_RUNNING then
    write_with_ttl('HSET', running, redis.call('TTL', key('environment', environment)), id, data)
  end
else
  lose_process(cjson.decode(data))
end
