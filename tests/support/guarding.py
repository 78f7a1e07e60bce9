"""No test runs a dangerous command. An operator's rule makes a harmless one need approval."""

import json
import uuid

from support.machine import ROOT
from support.sessions import Tools
from support.waiting import TIMEOUT

MARK = {"command": "mkdir -p marks && mktemp marks/XXXXXX"}
ASKS = {"rules": {"temporary_file": {"programs": "mktemp", "reason": "It makes a temporary file."}}}


def new_session(client, **options):
    return Tools(client.session(uuid.uuid4().hex, **options))


def marks(tools):
    """Count how many times the command `MARK` has run."""
    return int(tools.sh("ls marks 2>/dev/null | wc -l"))


def requests_of(call, count=1):
    found = []
    for event in call.events(timeout=TIMEOUT):
        if event.type == "approval_requested":
            found.append(event.request)
        if len(found) == count:
            return found
    raise AssertionError(f"It ended after {len(found)} requests: {call.result()}")


def audit(fleet, *filters):
    ran = fleet.command("audit", "--json", *filters)
    assert ran.returncode == 0, ran.stderr
    return list(map(json.loads, ran.stdout.splitlines()))


def install(folder, group, **points):
    """Write these entry points to `folder`, and return the variables that make a process find them."""
    metadata = folder / "extension-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: extension\nVersion: 1\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    return {"PYTHONPATH": f"{folder}:{ROOT / 'tests'}"}
