"""Small tools that several packages use: cancellation, threads, text and large data."""
