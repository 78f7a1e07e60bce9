"""Small helpers that several packages use: cancellation, threads, logging, text and large data."""
