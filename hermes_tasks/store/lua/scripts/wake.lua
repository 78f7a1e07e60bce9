-- uses: routing
-- Ends a worker's blocking read of its own queue, so that its next read includes the shared ones.
push_task(ARGV[2], 'wake', next_token(), '{}')
