"""Find the manual's code blocks, and run them as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from support.machine import ROOT
from support.services import Worker, clean_environment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_INSTALLS = re.compile(r"(python3 -m venv \S+ && \S+)?pip install ")


class Block(NamedTuple):
    page: str
    language: str
    text: str


def page_name(path):
    """Return the name by which tests refer to a page: `README`, `fleet` or `how-to/deploy`."""
    return path.relative_to(ROOT).as_posix().removeprefix("docs/").removesuffix(".md")


BLOCKS = [Block(page_name(page), *found) for page in PAGES for found in FENCED.findall(page.read_text())]


def block(page, containing):
    """Return the one code block of `page` that contains the given text."""
    found = [it.text for it in BLOCKS if it.page == page and containing in it.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} contain {containing!r}."
    return found[0]


def python(page, containing, **names):
    """Run a Python block with `names` as its globals, and return the globals that it leaves."""
    exec(block(page, containing), names)
    return names


def is_configuration(found):
    """Say whether a block is a worker's configuration. tests/docs/test_reference.py loads each of those."""
    return found.language == "yaml" and found.text.startswith(("profiles:", "custom_toolsets:"))


class Terminal:
    """A shell in `folder`. It skips `pip install` lines, because the tests' environment has every extra."""

    def __init__(self, folder, **variables):
        self.folder = folder
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.env = clean_environment(PATH=path, HOME=str(folder), FLOWER_PORT="0", no_proxy="127.0.0.1")
        self.env |= {"XDG_STATE_HOME": str(folder), **variables}
        self.services = []

    def type(self, text, leaving_out=()):
        """Run each line and return its output. For a line that ends in `&`, wait until it is ready."""
        printed = []
        for line in text.replace("\\\n", "").splitlines():
            line = line.removeprefix("$ ").partition("  # ")[0].strip()
            if not line or _INSTALLS.match(line) or any(it in line for it in leaving_out):
                continue
            if line.startswith("export "):
                name = line.split()[1].partition("=")[0]
                self.env[name] = self._run(f'{line}; printf %s "${name}"')
            elif line.endswith("&"):
                printed.append(self.start(line.removesuffix("&")).ready().log)
            else:
                printed.append(self._run(line))
        return printed

    def start(self, line):
        argv = ["bash", "-c", f"cd {self.folder} && exec {line}"]
        self.services.append(Worker(self.folder / f"service-{len(self.services)}.log", argv, self.env))
        return self.services[-1]

    def close(self):
        for service in reversed(self.services):
            service.stop()

    def _run(self, line):
        options = {"cwd": self.folder, "env": self.env, "stdin": subprocess.DEVNULL, "timeout": 90}
        ran = subprocess.run(["bash", "-c", line], capture_output=True, text=True, check=False, **options)
        assert ran.returncode == 0, (line, ran.stdout, ran.stderr)
        return ran.stdout
