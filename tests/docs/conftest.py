from contextlib import closing

import pytest

from support.machine import ROOT
from support.pages import Terminal


@pytest.fixture
def terminal(short_path):
    (short_path / "workers").symlink_to(ROOT / "workers")
    with closing(Terminal(short_path)) as terminal:
        yield terminal


@pytest.fixture
def operator(terminal, manual):
    """A terminal that is connected to the fleet in the test module's `manual` fixture."""
    terminal.env["HERMES_TASKS_BROKER_URL"] = manual.redis.url
    return terminal
