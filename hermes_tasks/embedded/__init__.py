"""The private broker and workers that `Client.embedded` and `up` start, and their supervisor."""
