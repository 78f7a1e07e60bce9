-- uses: abort
-- Ends a call on which another script has failed. Gives its status, or nothing if it runs under another lease.
return abort(ARGV[2], ARGV[3])
