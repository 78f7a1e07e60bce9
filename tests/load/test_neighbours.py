"""Calls that are as costly as the limits allow, all at once on one worker, beside a quiet session."""

import json
import os
import signal
import subprocess
import sys

import pytest

from support.machine import ROOT

INPUTS = [
    *("f-string", "toml", "pipeline", "empty-lists", "patch"),
    *("output-passwords", "program-output", "nested-large", "js-returns-lists", "js-nested-large"),
    *("mcp-lists", "plugin-text", "gateway-rows", "mcp-to-program"),
]
SECONDS = 500


@pytest.mark.timeout(SECONDS + 30)
def test_hostile_neighbours_harm_neither_the_worker_nor_a_quiet_session():
    """The benchmark kills a worker that passes 1.5 GB."""
    command = [
        sys.executable,
        ROOT / "benchmarks/neighbours.py",
        "--together",
        "--calls=1",
        "--json",
        *INPUTS,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as benchmark:
        try:
            row = json.loads(benchmark.communicate(timeout=SECONDS)[0])
        except subprocess.TimeoutExpired:
            os.killpg(benchmark.pid, signal.SIGKILL)
            raise

    assert (row["wrong"], row["reaped"], list(row["quiet"])) == ({}, False, ["ok"]), row
    assert row["megabytes"] < 250, row
    # The worker's own CPU time while a heartbeat was overdue, which a busy machine does not inflate.
    assert row["busy"] < 1, row
