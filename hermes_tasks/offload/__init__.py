"""Runs CPU-heavy work whose cost a model controls, such as parsing, outside the worker's process.

A worker's threads share one heap and one GIL, so one costly input could stall or exhaust the whole worker.
`jobs.run_in_child` runs such work in a child process with limits on memory and time. Small work may run on
the calling thread instead (`inline.py`).
"""
