"""Bounds the cores that an environment can use, and so the CPU time that its guest may claim."""

import os

from hermes_tasks.config.terminal import Terminal
from hermes_tasks.store.environments import MAX_CORES


def count_usable_cores(terminal: Terminal) -> float:
    if terminal.backend in ("local", "singularity"):
        return os.cpu_count() or MAX_CORES
    if terminal.backend == "docker":  # a cloud sandbox may use more than it has asked for
        return terminal.container_cpu or MAX_CORES
    return MAX_CORES
