-- uses: publishing routing sweeping
remove_worker(ARGV[2], true)
