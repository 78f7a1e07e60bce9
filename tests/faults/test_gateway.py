"""A gateway that is killed while it waits for a call."""

import subprocess
import sys

from support.sessions import Tools
from support.waiting import TIMEOUT, eventually

GATEWAY = """
import sys
from hermes_tasks import Client
Client(sys.argv[1]).session("s").call("terminal", {"command": sys.argv[2]}, idempotency_key="turn-1")
"""


def test_a_call_outlives_its_gateway_and_a_retry_does_not_run_it_again(fleet):
    fleet.worker()
    ledger, go = fleet.folder / "ledger", fleet.folder / "go"
    command = f"echo in; echo x >> {ledger}; until [ -e {go} ]; do sleep .05; done; echo out"
    with subprocess.Popen([sys.executable, "-c", GATEWAY, fleet.redis.url, command]) as gateway:
        eventually(ledger.exists)
        gateway.kill()
    session = fleet.client().session("s")
    call_id = session.submit("terminal", {"command": command}, idempotency_key="turn-1").id
    go.touch()
    *events, finished = fleet.client().get_call(call_id).events(timeout=TIMEOUT)
    assert "".join(event.text for event in events if event.type == "output") == "in\nout\n"
    assert finished.result == session.call("terminal", {"command": command}, idempotency_key="turn-1")
    assert (finished.result.status, Tools(session).sh(f"cat {ledger}")) == ("ok", "x")
