-- Replace a worker's manifest after its configuration has changed. A reaped or withdrawn worker is ignored.
---@uses reaper
---@param lease string
---@param manifest string  A `WorkerManifest` as JSON.
---@return Nothing.

local worker = read_fields(key('lease', lease), 'name', 'withdrawn')
if worker.name and not worker.withdrawn then
  publish_manifest(lease, cjson.decode(manifest))
  sweep('+inf')
end
admit_pending()
