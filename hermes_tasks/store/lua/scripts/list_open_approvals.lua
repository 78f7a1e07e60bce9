-- The ids of the requests that can still be answered. Leaves a channel, if it is given one, to ring at the next.
if ARGV[2] ~= '' then
  write_with_ttl('SADD', key('approvals', 'watchers'), 60, ARGV[2])
end
return redis.call('ZRANGEBYSCORE', key('approvals'), '(' .. now, '+inf')
