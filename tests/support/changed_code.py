"""Workers of another version: they run a copy of the package, with a change to the guest."""

import copy
import shutil
import sys

from support.machine import ROOT

FIX = '\n_uname = os.uname()\nos.uname = lambda: os.uname_result(("Fixed", *_uname[1:]))\n'


def changed_site(fleet, change=FIX):
    """Return the fleet's site, with workers whose guest has `change` at the end of one module."""
    folder = fleet.folder / f"code-{len(fleet.workers)}"
    shutil.copytree(ROOT / "hermes_tasks", folder / "hermes_tasks")
    with (folder / "hermes_tasks/guest/environment_handlers.py").open("a") as module:
        module.write(change)
    python, _, module, *arguments = fleet.site.command(fleet.folder / "state")
    code = f"import runpy, sys; sys.path[0] = {str(folder)!r}; runpy.run_module({module!r}, None, '__main__')"
    site = copy.copy(fleet.site)
    site.command = lambda _: [python, "-c", code, *arguments]
    return site


def is_fixed(session):
    """Return whether the session's guest runs the code with `FIX`."""
    return session.info()["os"] == "Fixed"
