"""The sandbox of the local backend: what it shows of the machine, and the two ways to enforce that."""
