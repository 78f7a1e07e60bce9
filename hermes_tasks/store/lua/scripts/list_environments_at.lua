-- List the environments at some places.
---@uses environments
---@param lease string
---@param places string[]
---@return Each `EnvironmentRecord` as JSON.

local is_wanted, found = {}, {}
for _, place in ipairs(places) do
  is_wanted[place] = true
end

local function check_environment(id)
  local spec = read_field(key('environment', id), 'facts')
  if spec and is_wanted[cjson.decode(spec).place] then
    table.insert(found, read_environment_json(id, lease))
  end
end

for _, id in ipairs(redis.call('ZRANGE', key('environments'), 0, -1)) do
  skip_newer_format(check_environment, id)
end
return found
