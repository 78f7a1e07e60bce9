"""The local backend under default settings, on a worker that is an ordinary user."""

import math

from hermes_tasks.backends.sandbox import landlock_launcher
from support.machine import missing, need
from support.unprivileged import Unprivileged

# What bwrap does on Ubuntu 24.04, where AppArmor refuses it.
_REFUSED_BWRAP = "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2\nexit 1\n"


class _Default(Unprivileged):
    def start(self):
        super().start()
        del self.terminal["confine"]
        self.programs = self.folder / "bin"
        self.programs.mkdir()
        self.path = f"{self.programs}:{self.path}"

    def workspaces(self, fleet):
        return list({*super().workspaces(fleet), *(it.name for it in fleet.folder.glob("*/homes/*/*"))})


class Bubblewrap(_Default):
    name, version = "bubblewrap", math.inf

    def start(self):
        need("bwrap")
        super().start()


class Landlock(_Default):
    name, version = "Landlock", landlock_launcher.abi()

    def start(self):
        if not landlock_launcher.abi():
            missing("Landlock")
        super().start()
        (self.programs / "bwrap").write_text(_REFUSED_BWRAP)
        (self.programs / "bwrap").chmod(0o755)


class OldLandlock(Landlock):
    """A site whose worker uses only the Landlock features of Debian 12's kernel."""

    version = min(2, landlock_launcher.abi())
    entry = [
        "-c",
        "from hermes_tasks.backends.sandbox import landlock_launcher as launcher; "
        f"launcher.abi = lambda: {version}; import hermes_tasks.__main__",
    ]
