"""Workers of another version: they run a copy of the package, with a change to the guest."""

import copy
import shutil

from support.machine import ROOT

FIX = '\n_uname = os.uname()\nos.uname = lambda: os.uname_result(("Fixed", *_uname[1:]))\n'


def changed_site(fleet, change=FIX):
    """Return the fleet's site, with workers whose guest has `change` at the end of one module."""
    folder = fleet.folder / f"code-{len(fleet.workers)}"
    shutil.copytree(ROOT / "hermes_tasks", folder / "hermes_tasks")
    with (folder / "hermes_tasks/guest/environment_handlers.py").open("a") as module:
        module.write(change)

    def command(state_folder):
        argv = list(fleet.site.command(state_folder))
        at = argv.index("-m")
        run = f"runpy.run_module({argv[at + 1]!r}, None, '__main__')"
        argv[at : at + 2] = ["-c", f"import runpy, sys; sys.path[0] = {str(folder)!r}; {run}"]
        return argv

    site = copy.copy(fleet.site)
    site.command = command
    return site


def is_fixed(session):
    """Return whether the session's guest runs the code with `FIX`."""
    return session.info()["os"] == "Fixed"
