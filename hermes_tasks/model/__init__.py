"""The messages, errors and limits that every other package shares."""
