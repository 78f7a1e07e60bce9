"""Servers that speak Redis's protocol and cannot be a broker. A real Redis imitates each of them."""

from contextlib import closing, suppress

import pytest

from hermes_tasks import BrokerUnavailableError
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.monitoring.doctor.fleet import check_broker
from hermes_tasks.store.connection import Store
from support.proxy import Proxy
from support.services import Fleet
from support.waiting import TIMEOUT

NO_KEYS = b"-ERR Lua scripts without any input keys are not supported.\r\n"


class Rewriter(Proxy):
    """Passes requests and replies through a function."""

    def __init__(self, server, rewrite):
        self._rewrite = rewrite
        super().__init__(server)

    def _carry(self, source, destination, switch):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                destination.sendall(self._rewrite(data))


def hide_fields(data):
    """Redis Software's INFO has other fields. The lengths stay, since the protocol counts bytes."""
    for name in (b"maxmemory_policy:", b"maxmemory:", b"aof_enabled:"):
        data = data.replace(b"\n" + name, b"\n" + name.upper())
    return data


def run_broker_check(url):
    with closing(Store(BrokerAddress.parse(url, "hermes"))) as store:
        return list(check_broker(store))


def check_that_all_say(fleet, url, cause):
    (finding,) = run_broker_check(url)
    assert (finding.status, "docs/fleet.md" in finding.fix) == ("fault", True)
    worker = fleet.start_worker(url=url)
    assert worker.process.wait(TIMEOUT) == 125
    with pytest.raises(BrokerUnavailableError) as raised:
        fleet.client(url).session("s")
    for text in (finding.message, worker.log, str(raised.value)):
        assert "cannot serve as a broker" in text
        assert cause in text
        assert "Traceback" not in text


@pytest.mark.parametrize(
    ("rewrite", "cause"),
    [
        # Redis refuses SAVE in a script, as Redis Cloud refuses INFO.
        (
            lambda it: it.replace(b"redis.pcall('INFO', section)", b"redis.pcall('SAVE')         "),
            "call INFO",
        ),
        (lambda it: it.replace(b"'master_replid2'", b"'master_replid3'"), "lacks master_replid3"),
        (lambda it: NO_KEYS if it.startswith(b"-NOSCRIPT") else it, "do not declare their keys"),
    ],
    ids=["no INFO in scripts", "a missing field", "no scripts without keys"],
)
def test_doctor_worker_and_client_name_what_a_service_lacks(fleet, rewrite, cause):
    with closing(Rewriter(fleet.redis, rewrite)) as proxy:
        check_that_all_say(fleet, proxy.url, cause)


def test_a_server_without_info_is_not_blamed_on_its_user(short_path):
    with closing(Fleet(short_path, options=["--rename-command", "INFO", "HIDDEN"])) as fleet:
        check_that_all_say(fleet, fleet.redis.url, "INFO")


def test_doctor_copes_with_an_info_that_shows_less(fleet):
    with closing(Rewriter(fleet.redis, hide_fields)) as proxy:
        assert [it.status for it in run_broker_check(proxy.url)] == ["ok", "warning", "warning"]
