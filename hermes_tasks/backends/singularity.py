"""The Singularity backend, which is also Apptainer's: a container that needs no daemon and no root."""

import os
import shutil
from pathlib import Path

from hermes_tasks.backends import bundle, variables
from hermes_tasks.backends.base import BackendError, ImageBackend, Spec
from hermes_tasks.backends.subprocess_backend import LaunchPlan, SubprocessBackend

PULL_TIMEOUT = 1800
# The container's folders that `--workdir` keeps on the worker's disk.
_SCRATCH = ("/tmp", "/var/tmp", "~")
# Apptainer itself reads these. `--containall` keeps them out of the container.
_LAUNCHER_VARIABLES = ("CACHEDIR", "TMPDIR", "CONFIGDIR", "DOCKER_USERNAME", "DOCKER_PASSWORD")


class SingularityBackend(SubprocessBackend, ImageBackend):
    """Runs the guest under `apptainer exec` or `singularity exec`."""

    def plan_launch(self, spec: Spec, home: Path) -> LaunchPlan:
        terminal = self.terminal
        program = shutil.which("apptainer") or shutil.which("singularity")
        if program is None:
            raise BackendError("Neither apptainer nor singularity is on the worker's PATH")
        workspace = self.own_workspace(spec) if self.persistent else home / "workspace"
        for folder in (workspace, home / "scratch"):
            folder.mkdir(exist_ok=True)
        image = terminal.singularity_image
        is_url = "://" in image[1:] and image[0].isalpha()
        if not is_url:  # an absolute path cannot be mistaken for an option
            image = os.path.abspath(os.path.expanduser(image))
        mount = 'type=bind,"source={}",destination={}'.format(
            str(workspace).replace('"', '""'), bundle.CONTAINER_WORKSPACE
        )
        argv = [
            *(program, "exec", "--containall", "--writable-tmpfs", "--no-eval", "--pwd", "/"),
            *("--workdir", str(home / "scratch"), "--mount", mount),
            *(() if terminal.has_network else ("--net", "--network", "none")),
            image,
            *bundle.bootstrap_command(self.python, spec.id),
        ]
        wanted = {
            f"{prefix}_{name}" for prefix in ("APPTAINER", "SINGULARITY") for name in _LAUNCHER_VARIABLES
        }
        passed = {name: value for name, value in os.environ.items() if name in wanted}
        settings = bundle.guest_settings(
            terminal,
            spec,
            home=bundle.CONTAINER_HOME,
            own_workspace=bundle.CONTAINER_WORKSPACE,
            cwd=terminal.cwd,
            host_folders=[],
        )
        return LaunchPlan(argv, variables.scrubbed() | passed, settings, PULL_TIMEOUT, _SCRATCH)
