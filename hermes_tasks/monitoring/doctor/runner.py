"""Runs all of `doctor`'s checks concurrently, within one deadline."""

import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from hermes_tasks.backends.base import BackendContext
from hermes_tasks.common.text import shorten, suggest
from hermes_tasks.config.state import StateFolder
from hermes_tasks.config.worker_config import load_worker_config
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.address import URL_VARIABLE, BrokerAddress
from hermes_tasks.model.errors import ConfigError
from hermes_tasks.monitoring.doctor import fleet, sessions, stores
from hermes_tasks.monitoring.doctor.findings import Check, CheckResult
from hermes_tasks.monitoring.doctor.profiles import build_checks
from hermes_tasks.snapshots.location import get_private_paths, get_secrets, parse_location, resolve_location
from hermes_tasks.store.connection import Store

CLEANUP_TIMEOUT = 3
_BROKER_FIX = (
    f"Check that it is running, and the host, port and login in {URL_VARIABLE}. "
    "broker_config/users.acl has the rights that its user needs."
)


class _CheckRunner:
    """Runs each check in a thread. A check may start further checks, which are reported after it."""

    def __init__(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self._seconds = seconds
        self._started: list[tuple[Check, threading.Thread, list[CheckResult]]] = []

    def start(self, check: Check) -> None:
        def run() -> None:
            try:
                for finding in check.run():
                    found.append(finding)
            except Exception as error:  # any error, including one from a backend's library, is a finding
                found.append(CheckResult("fault", str(error) or type(error).__name__, check.fix))

        found: list[CheckResult] = []
        thread = threading.Thread(target=run, name=check.name, daemon=True)
        thread.start()
        self._started.append((check, thread, found))

    def findings(self) -> Iterator[CheckResult]:
        """Wait for each check in turn, and yield its findings with their secrets masked."""
        for check, thread, found in self._started:
            thread.join(max(0, self.deadline + CLEANUP_TIMEOUT - time.monotonic()))
            if thread.is_alive():
                timed_out = CheckResult("fault", f"It gave no answer within {self._seconds:g} s.", check.fix)
                found = [*found, timed_out]
            for finding in found:
                lines = check.mask(finding.message).strip().splitlines()
                yield finding._replace(check=check.name, message="\n".join(shorten(it, 1000) for it in lines))


def run_checks(seconds: float, **given: str | None) -> list[CheckResult]:
    """Run every check and return the findings. `given` has the options of the `doctor` command."""
    logging.disable()  # library logs are not masked, and their errors become findings anyway
    runner, namespace = _CheckRunner(seconds), given["namespace"] or ""
    with tempfile.TemporaryDirectory(prefix="hermes-tasks-", ignore_cleanup_errors=True) as scratch:
        # Use a separate namespace and folder, or a worker's sweep would remove the test environments.
        context = BackendContext(f"{namespace}-doctor", "doctor", StateFolder.open(scratch))
        if url := given["broker"]:
            address = BrokerAddress.parse(url, namespace)
            mask = Masker(dict.fromkeys(address.passwords, "broker_password"))
            runner.start(Check("broker", partial(_check_broker, runner, Store(address)), _BROKER_FIX, mask))
        else:
            runner.start(Check("broker", _no_broker, _BROKER_FIX))
        fix = "Correct the file, or name the profiles that this machine serves by --pool or --profile."
        runner.start(Check("configuration", partial(_check_configuration, runner, context, given), fix))
        check_store = partial(
            stores.check_store, given["store"], StateFolder.locate(given["state_dir"]), namespace
        )
        runner.start(Check("store", check_store, stores.STORE_FIX, Masker(get_secrets(given["store"] or ""))))
        order = {"broker": 0, "workers": 1, "beat": 2, "sessions": 3, "store": 4, "configuration": 5}
        return sorted(runner.findings(), key=lambda it: order.get(it.check, len(order)))


def _no_broker() -> Iterable[CheckResult]:
    fix = f"Set {URL_VARIABLE}. `hermes-tasks up` starts a broker and prints its URL."
    return [CheckResult("warning", "None is set, so only this machine's profiles are checked.", fix)]


def _check_broker(runner: _CheckRunner, store: Store) -> Iterator[CheckResult]:
    yield from fleet.check_broker(store)
    runner.start(Check("workers", partial(fleet.check_workers, store), _BROKER_FIX))
    runner.start(Check("workers", partial(stores.check_workers, store), _BROKER_FIX))
    runner.start(Check("beat", partial(fleet.check_beat, store), _BROKER_FIX))
    runner.start(Check("sessions", partial(sessions.check_stranded, store), _BROKER_FIX))


def _check_configuration(
    runner: _CheckRunner, context: BackendContext, given: dict[str, str | None]
) -> Iterator[CheckResult]:
    only = given["profile"]
    default_pool = {"profiles": [only]} if only else None
    worker_config = load_worker_config(given["config"], given["pool"] or default_pool)
    served = {name: it for name, it in worker_config.served.items() if only in (None, name)}
    if not served:
        raise ConfigError(f"The pool serves no such profile. {suggest(only or '', worker_config.served)}")
    yield CheckResult("ok", f"{given['config'] or 'The default one'} has the profiles: {', '.join(served)}.")
    yield from (CheckResult("warning", it, "Remove or complete that key.") for it in worker_config.warnings)
    state = StateFolder.locate(given["state_dir"])
    nearest = next(it for it in (state, *state.parents) if os.path.exists(it))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        yield CheckResult(
            "fault", f"The state folder {state} cannot be written.", "Give another --state-dir."
        )
    with suppress(OSError):
        shutil.copy(state / "known_hosts", context.state.path)
    private_paths = [state, *worker_config.files]
    if given["store"]:
        with suppress(ConfigError):  # the store's own check reports that
            private_paths += get_private_paths(resolve_location(parse_location(given["store"])))
    context = replace(context, private_paths=tuple(private_paths))
    for name, settings in served.items():
        for check in build_checks(name, settings, context, runner.deadline):
            runner.start(check)
