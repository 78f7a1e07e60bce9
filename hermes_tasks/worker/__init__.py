"""The worker process: its wiring, lease, name lock, configuration watcher and queue selection.

`service.Worker` puts the parts together. The package `execution` runs the calls.
"""
