"""Find the manual's code blocks, and run them as a reader would."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from support.machine import ROOT
from support.services import Worker, clean_environment
from support.waiting import eventually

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


def output_of(page, containing):
    """Return the `text` block that follows a code block, which shows what the code prints."""
    code = block(page, containing)
    on_page = [it for it in BLOCKS if it.page == page]
    shown = on_page[[it.text for it in on_page].index(code) + 1]
    assert shown.language == "text", shown
    return shown.text


def assert_printed(printed, shown):
    """Compare output with what a page shows. There, `…` stands for any text, and column widths may differ."""
    lines = [" ".join(line.split()) for line in printed.strip().splitlines()]
    expected = [" ".join(line.split()) for line in shown.strip().splitlines()]
    assert len(lines) == len(expected), printed
    for line, pattern in zip(lines, expected, strict=True):
        assert re.fullmatch(".+".join(map(re.escape, pattern.split("…"))), line), printed


def run_script(page, containing, typed=""):
    """Run a Python block as a program, with `typed` as its input, and return what it prints."""
    argv = [sys.executable, "-c", block(page, containing)]
    return subprocess.check_output(argv, input=typed, text=True, env=clean_environment(), timeout=60)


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


class Bash:
    """One bash process in a terminal's folder, for blocks that use loops, variables or job control."""

    def __init__(self, terminal):
        self._folder = terminal.folder
        self._process = subprocess.Popen(
            ["bash", "-e"],
            cwd=terminal.folder,
            env=terminal.env,
            stdin=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._count = 0

    def run(self, commands):
        """Run the commands, fail if one of them does, and return their standard output."""
        self._count += 1
        script, output, done = (self._folder / f"step-{self._count}.{it}" for it in ("sh", "out", "done"))
        script.write_text(commands)
        print(f". {script} < /dev/null > {output}; touch {done}", file=self._process.stdin, flush=True)
        eventually(lambda: done.exists() or self._process.poll() is not None, commands, seconds=90)
        assert done.exists(), (commands, output.read_text())
        return output.read_text()

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
