import os
import signal
import sys
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import cache

import pytest
from hypothesis import settings

from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.protocol import process_tree
from hermes_tasks.store.scripts import load_script
from support.every_site import FEW_SITES, OTHER_SITES, SITES
from support.home import home_without_profile
from support.machine import Sleeper, descendants, open_folder, reap_orphans
from support.seaweed import Seaweed
from support.services import Fleet
from support.waiting import eventually

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=300, database=None)
settings.load_profile("seeded")
process_tree.adopt_orphans()
# A shell ignores it for a job in the background, and every process that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# A version manager's shim would add a fifth of a second to the start of each program.
os.environ["PATH"] = f"{sys.base_prefix}/bin:{os.environ['PATH']}"
os.environ["HOME"] = home_without_profile()
os.environ.pop("XDG_STATE_HOME", None)


def pytest_addoption(parser):
    parser.addoption("--chaos-calls", type=int, default=600)
    parser.addoption("--chaos-rounds", type=int, default=6, help="Each has two faults at once.")
    parser.addoption("--chaos-worker-rounds", type=int, default=2, help="Each has a fault of a worker.")
    parser.addoption("--chaos-disk-rounds", type=int, default=2, help="Each has a fault of a machine.")
    parser.addoption("--every-case", action="store_true", help="Of tools and recovery, on every backend.")
    parser.addoption("--chaos-seed", type=int, default=1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Send tests that share a backend's or a module's services to the same xdist process."""
    if not config.getoption("--every-case"):
        items[:] = select_cases(items)
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(site_of(item) or item.path.stem))


def site_of(item):
    return getattr(getattr(item, "callspec", None), "params", {}).get("site")


def select_cases(items):
    """Keep every case of a tool test for `local`, and a third of its cases for each other backend."""
    cases, dropped = defaultdict(list), set()
    for item in items:
        is_needless = item.get_closest_marker("few_sites") and site_of(item) not in FEW_SITES
        if is_needless or item.get_closest_marker("every_case"):
            dropped.add(item)
        elif item.path.parent.name == "tools" and site_of(item) != "local":
            cases[item.function, site_of(item)].append(item)
    for (_, site), own in cases.items():
        first = list(SITES).index(site) % min(3, len(own))
        dropped |= set(own) - set(own[first::3])
    return [item for item in items if item not in dropped]


@pytest.fixture(scope="module", autouse=True)
def _orphans_are_reaped():
    yield
    reap_orphans()


@pytest.fixture(scope="session")
def sites():
    """A function that returns a site by its name, and starts the site on first use."""
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context((SITES | OTHER_SITES)[name]()))


@pytest.fixture(scope="session")
def site(request, sites):
    return sites(request.param)


@pytest.fixture(autouse=True)
def _no_ambient_settings(monkeypatch):
    for name in ("BROKER_URL", "NAMESPACE", "PROFILE", "CONFIG", "STATE_DIR", "STORE"):
        monkeypatch.delenv(f"HERMES_TASKS_{name}", raising=False)


@pytest.fixture
def timings(monkeypatch):
    """A function that sets lease and waiting times, here and in workers that the test starts later."""

    def set_timings(**seconds):
        for name, value in seconds.items():
            monkeypatch.setattr(TIMINGS, name, value)
        load_script.cache_clear()

    yield set_timings
    load_script.cache_clear()


@pytest.fixture
def short_leases(timings):
    """Halve the time that it takes to find a dead worker. Less would reap live ones on a busy machine."""
    names = ("lease", "heartbeat_interval", "outage_gap", "lock", "lock_renewal_interval")
    timings(
        **{name: getattr(TIMINGS, name) / 2 for name in (*names, "result_poll_interval", "recheck_interval")}
    )


@pytest.fixture
def no_process_is_left():
    before = descendants()
    yield
    eventually(lambda: not descendants() - before, "every process of the test to end")


@pytest.fixture
def short_path():
    """A temporary folder in which a socket's path fits."""
    with open_folder() as folder:
        yield folder


@pytest.fixture
def fleet(no_process_is_left):
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        yield fleet


@pytest.fixture
def start_fleet(short_path, no_process_is_left):
    """A function that starts a fleet with options, such as another kind of broker."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(Fleet(short_path, **options)))


@pytest.fixture(scope="module")
def module_fleet():
    """A fleet with one local worker, shared by a module's tests. They must leave it as they found it."""
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        fleet.worker("only")
        yield fleet


@pytest.fixture
def site_fleet(site, no_process_is_left):
    """A fleet whose workers are on `site`."""
    with open_folder() as folder, closing(Fleet(folder, site=site)) as fleet:
        yield fleet
    site.clear()


@pytest.fixture(scope="session")
def s3_server():
    with open_folder() as folder, closing(Seaweed(folder)) as server:
        yield server


@pytest.fixture
def s3_location(s3_server, monkeypatch):
    """A new `s3://` location. Its variables are set here, and so in the workers that the test starts."""
    s3_server.set_variables(monkeypatch)
    return s3_server.new_location()


@pytest.fixture
def sleeper():
    return Sleeper()
