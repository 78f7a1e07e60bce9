-- uses: closing
return close_session(ARGV[2], ARGV[3])
