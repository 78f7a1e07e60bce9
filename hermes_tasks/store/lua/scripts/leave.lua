-- uses: reaper
await_successor(ARGV[2])
remove_worker(ARGV[2])
