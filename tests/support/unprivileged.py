"""A worker that is not root, for tests that run as root.

It gets a mount namespace of its own, where it has an account and can read this Python and this
checkout, wherever they are. The machine's own accounts are not touched.
"""

import os
import shlex
import sys
import sysconfig
from pathlib import Path

from support.machine import COMMAND, ROOT, need
from support.sites import Site

USER, UID = "tester", 61234


class Unprivileged(Site):
    entry = COMMAND[1:]
    """The arguments that follow `python` in the worker's command."""

    def start(self):
        self.path = "/usr/local/bin:/usr/bin:/bin"
        (self.folder / "home").mkdir()
        self.etc = {
            "passwd": f"root:x:0:0::/root:/bin/sh\n{USER}:x:{UID}:{UID}::{self.folder}/home:/bin/bash\n",
            "group": f"root:x:0:\n{USER}:x:{UID}:\n",
        }

    def command(self, state_folder):
        if os.getuid() != 0:
            return ["env", f"HOME={self.folder}/home", f"PATH={self.path}", sys.executable, *self.entry]
        for folder in (state_folder, self.folder / "home"):
            folder.mkdir(exist_ok=True)
            os.chown(folder, UID, UID)
        views = {"python": sys.base_prefix, "packages": sysconfig.get_path("purelib"), "checkout": ROOT}
        mounts = [(source, self.folder / name) for name, source in views.items()]
        for _, target in mounts:
            target.mkdir(exist_ok=True)
        for name, text in self.etc.items():
            (self.folder / name).write_text(text)
            (self.folder / name).chmod(0o644 if name in ("passwd", "group") else 0o440)
            mounts.append((self.folder / name, Path("/etc", name)))
        script = "".join(f"{shlex.join(['mount', '--bind', *map(str, pair)])} && " for pair in mounts)
        python, packages, checkout = (self.folder / name for name in views)
        return [
            *(need("unshare"), "--mount", "--wd=/", "sh", "-c", f'{script} exec "$@"', "sh"),
            *(need("setpriv"), f"--reuid={UID}", f"--regid={UID}", "--clear-groups"),
            *("env", f"HOME={self.folder}/home", f"USER={USER}", f"PATH={self.path}"),
            *(f"PYTHONPATH={checkout}:{packages}", f"LD_LIBRARY_PATH={python}/lib"),
            python / Path(sys.executable).resolve().relative_to(Path(sys.base_prefix).resolve()),
            *self.entry,
        ]
