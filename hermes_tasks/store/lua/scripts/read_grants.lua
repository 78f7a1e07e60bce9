-- uses: grants
for _, id in ipairs(redis.call('HKEYS', key('grants'))) do
  drop_if_ended(id)
end
return redis.call('HVALS', key('grants'))
