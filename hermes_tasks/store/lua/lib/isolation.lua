-- Stands before every script, so that a damaged record or a faulty step stops no work on others.

-- The errors that `isolated` has caught. They go back with the script's reply, to be logged.
local caught = {}
local MAX_CAUGHT = 10
-- These say something of the server, the user or the version, and so are not one step's failure.
local NOT_ISOLATED = {NEWER = true, OOM = true, UNSUITABLE = true, NOPERM = true}

-- Runs a step, and gives whether it succeeded and what it returned. What it wrote before it failed stays.
local function isolated(step, ...)
  local subject = ...
  local done, outcome = pcall(step, ...)
  if done then
    return true, outcome
  end
  local message = tostring(type(outcome) == 'table' and outcome.err or outcome)
  if NOT_ISOLATED[string.match(message, '^%u+')] or string.find(message, 'ACL failure')
    or string.find(message, 'user executing the script') then
    error({err = message})
  end
  if #caught < MAX_CAUGHT then
    table.insert(caught, (type(subject) == 'string' and subject .. ': ' or '') .. message)
  end
  return false
end
