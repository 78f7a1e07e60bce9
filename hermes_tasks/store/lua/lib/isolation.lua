-- Error isolation, so that one damaged record or faulty step does not stop the work on other records.
-- Every script includes this file.

-- The errors that `run_isolated` has caught. They are sent with the script's reply, and Python logs them.
local caught_errors = {}

-- Run `step`, and return whether it succeeded and what it returned. Redis has no rollback, so whatever the
-- step wrote before it failed stays.
local function run_isolated(step, ...)
  local subject = ...
  local succeeded, outcome = pcall(step, ...)
  if succeeded then
    return true, outcome
  end
  local MAX_CAUGHT_ERRORS = 10
  -- These errors concern the server, the user or the format, and not one step, so they end the script.
  local FATAL_CODES = {NEWER = true, OOM = true, UNSUITABLE = true, NOPERM = true}
  local message = tostring(type(outcome) == 'table' and outcome.err or outcome)
  if FATAL_CODES[string.match(message, '^%u+')] or string.find(message, 'ACL failure')
    or string.find(message, 'user executing the script') then
    error({err = message})
  end
  if #caught_errors < MAX_CAUGHT_ERRORS then
    table.insert(caught_errors, (type(subject) == 'string' and subject .. ': ' or '') .. message)
  end
  return false
end

-- Like `run_isolated`, but also return false if the step meets a record of a newer format. Use it for work
-- on records that the caller did not ask about: a newer version's workers will deal with those.
local function skip_newer_format(step, ...)
  local no_fatal_error, succeeded_or_error, outcome = pcall(run_isolated, step, ...)
  if no_fatal_error then
    return succeeded_or_error, outcome
  end
  local message = type(succeeded_or_error) == 'table' and succeeded_or_error.err or succeeded_or_error
  if not string.find(message, '^NEWER ') then
    error({err = message})
  end
  return false
end
