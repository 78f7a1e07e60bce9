"""Installs past releases from the repository's history, and runs their clients and workers."""

import copy
import json
import shutil
import subprocess
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import yaml
from packaging.requirements import Requirement

from support import brokers
from support.machine import ROOT
from support.pages import FENCED, Block
from support.services import Fleet, clean_environment

RELEASES = {1: "3d85525"}
"""The last released commit of each stored format."""

GIT = ["git", "-C", ROOT]
OLD_GATEWAY = Path(__file__).with_name("old_gateway.py")


class Release:
    """One release, in a virtual environment of its own that borrows this one's dependencies."""

    def __init__(self, commit, folder):
        archive = subprocess.check_output([*GIT, "archive", commit])
        self.source = folder / "source"
        self.source.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", self.source], input=archive, check=True)
        _check_dependencies(self.source)
        venv.create(folder / "venv", symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        (self.source / "hermes_tasks").rename(self.packages / "hermes_tasks")
        # These folders come after the release's, and Python does not read the .pth files in them, so the
        # current code is out of reach however it was installed.
        borrowed = {sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}
        (self.packages / "dependencies.pth").write_text("\n".join(borrowed))
        # Isolated mode keeps the working directory and PYTHONPATH out of the search for modules.
        self.python = [str(folder / "venv/bin/python"), "-I"]
        self.command = [*self.python, "-m", "hermes_tasks"]

    def blocks(self):
        """Return the code blocks of the release's manual."""
        pages = [self.source / "README.md", *sorted(self.source.glob("docs/*.md"))]
        return [Block(page.stem, *found) for page in pages for found in FENCED.findall(page.read_text())]

    def run(self, step, env=None, **arguments):
        """Call a function of `old_gateway.py` in the release's Python, and return its result."""
        argv = [*self.python, OLD_GATEWAY, step, json.dumps(arguments, default=str)]
        return json.loads(output_of(argv, env))


class UpgradedFleet(Fleet):
    """A fleet that starts on a release. Its Redis and its pools keep the release's configuration."""

    def __init__(self, release, folder, site=None):
        with mock.patch.object(brokers, "ROOT", release.source):
            super().__init__(folder, site)
        self.release = release
        self.old_env = {"HERMES_TASKS_BROKER_URL": self.redis.url}
        self.pool = self.site.pool
        if isinstance(self.pool, str):
            self.pool = yaml.safe_load((release.source / f"workers/{self.pool}.yaml").read_text())

    def start_worker(self, *arguments, **options):
        return super().start_worker(*arguments, **{"pool": self.pool} | options)

    def start_old_worker(self, *arguments, **options):
        site = copy.copy(self.site)
        site.command = lambda _: self.release.command
        return self.start_worker(*arguments, site=site, **options)

    def old_gateway(self, step, **arguments):
        return self.release.run(step, self.old_env, **arguments)

    def old_command(self, *arguments):
        return output_of([*self.release.command, *arguments], self.old_env)

    def stop_workers(self):
        for worker in self.workers:
            assert worker.stop() == 0, worker.log


def output_of(argv, env=None):
    env = clean_environment(**env or {})
    ran = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=120, check=False)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def as_parameter(commit):
    """Return a release as a pytest parameter, which skips if the commit is missing, even in CI."""
    reason = f"The upgrade tests need the commit {commit} from the repository's history"
    if not shutil.which("git"):
        return pytest.param(commit, marks=pytest.mark.skip(f"{reason}, and git is not installed."))
    ran = subprocess.run([*GIT, "cat-file", "-t", commit], capture_output=True, text=True, check=False)
    reason += f". Run them in a full clone. Git said: {ran.stderr.strip()}"
    return pytest.param(commit, marks=pytest.mark.skipif(ran.returncode != 0, reason=reason))


def _check_dependencies(source):
    project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    for name in (Requirement(it).name for it in project["dependencies"]):
        assert any(metadata.distributions(name=name)), f"The release needs {name}. Add it to the extra `dev`."
