import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from hermes_tasks.guest import tree
from support.machine import Sleeper, descendants
from support.services import Fleet
from support.waiting import eventually

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=300, database=None)
settings.load_profile("seeded")
tree.adopt_orphans()


@pytest.fixture(autouse=True)
def _no_ambient_settings(monkeypatch):
    for name in ("BROKER_URL", "NAMESPACE", "PROFILE", "CONFIG", "STATE_DIR"):
        monkeypatch.delenv(f"HERMES_TASKS_{name}", raising=False)


@pytest.fixture
def no_process_is_left():
    before = descendants()
    yield
    eventually(lambda: not descendants() - before, "every process of the test to end")


@pytest.fixture
def short_path():
    """A temporary folder in which a socket's path fits."""
    folder = tempfile.mkdtemp(prefix="ht-", dir="/tmp")
    yield Path(folder)
    shutil.rmtree(folder)


@pytest.fixture
def fleet(tmp_path, no_process_is_left):
    fleet = Fleet(tmp_path)
    yield fleet
    fleet.close()


@pytest.fixture
def sleeper():
    return Sleeper()
