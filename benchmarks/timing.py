"""Timing several kinds of work in alternation, and comparing their ratios with the targets."""

import statistics
import sys
import time
from typing import NamedTuple


class Row(NamedTuple):
    work: str
    ours: float
    peer: float
    unit: str
    target: float
    """The target: the highest acceptable value of `ours / peer`."""

    @property
    def holds(self):
        return self.ours <= self.target * self.peer

    def __str__(self):
        def times(ratio):
            return f"{1 / ratio:.1f}x less" if 0 < ratio < 0.67 else f"{ratio:.2f}x"

        figures = f"{self.ours:10.2f}{self.peer:11.2f} {self.unit:3}{times(self.ours / self.peer):>13}"
        return f"{self.work:52}{figures}{times(self.target):>13}  {'ok' if self.holds else 'MISSED'}"


HEADING = f"{'Work':52}{'ours':>10}{'peer':>11}    {'ratio':>13}{'target':>13}"


def check(is_right, what):
    if not is_right:
        sys.exit(f"A wrong result: {what}")


def timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - began) * 1000


def medians(turns, *samplers, warm_up=True):
    """Return each sampler's median. A sampler is a timing function and its number of samples in a turn."""
    samples = [[] for _ in samplers]
    for sample, _ in samplers if warm_up else ():
        sample()
    for _ in range(turns):
        for taken, (sample, count) in zip(samples, samplers, strict=True):
            taken += [sample() for _ in range(count)]
    return list(map(statistics.median, samples))


def calling(session, tool, arguments, is_right):
    def sample():
        began = time.perf_counter()
        result = session.call(tool, arguments)
        taken = (time.perf_counter() - began) * 1000
        check(result.status == "ok" and is_right(result.value), str(result)[:1000])
        return taken

    return sample
