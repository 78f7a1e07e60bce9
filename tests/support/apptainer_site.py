"""Apptainer on a sandbox directory, as a user who is not root."""

import subprocess

from support.images import root_file_system
from support.machine import need
from support.unprivileged import Unprivileged


class Apptainer(Unprivileged):
    pool = {"backends": ["singularity"]}

    def start(self):
        super().start()
        need("apptainer")
        sandbox = self.folder / "sandbox"
        sandbox.mkdir()
        subprocess.run(["tar", "-xf", root_file_system(), "-C", sandbox, "--exclude=./dev/*"], check=True)
        self.terminal = {"backend": "singularity", "singularity_image": str(sandbox)}
