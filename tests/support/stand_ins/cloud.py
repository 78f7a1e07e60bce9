"""A service's sandboxes and volumes, kept in a folder so that several workers and the tests share them."""

import json
import os
import shutil
import signal
import subprocess
import threading
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from support.machine import is_alive
from support.waiting import eventually

FOLDER_VARIABLE = "STAND_IN_FOLDER"
CREDENTIAL = "the-right-credential"
PATH = "/usr/local/bin:/usr/bin:/bin"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc")


class Cloud:
    def __init__(self, folder=None):
        self.folder = Path(folder or os.environ[FOLDER_VARIABLE])

    def create(self, request):
        """Create a sandbox. `request` has at least `volume` and `block_network`."""
        draft = self.folder / "drafts" / uuid.uuid4().hex
        for part in ("tmp", "workspace", "processes"):
            (draft / part).mkdir(parents=True)
        (draft / "request").write_text(json.dumps(request))
        (self.folder / "sandboxes").mkdir(exist_ok=True)
        return Box(draft.rename(self.folder / "sandboxes" / draft.name))

    def boxes(self):
        found = []
        for folder in self.folder.glob("sandboxes/*"):
            with suppress(FileNotFoundError):
                found.append(Box(folder))
        return found

    def volumes(self):
        return [path.name for path in self.folder.glob("volumes/*")]

    def add_volume(self, name):
        (self.folder / "volumes" / name).mkdir(parents=True, exist_ok=True)

    def remove_volume(self, name):
        shutil.rmtree(self.folder / "volumes" / name, ignore_errors=True)

    def cause(self, fault, times=1):
        (self.folder / "faults" / fault).mkdir(parents=True, exist_ok=True)
        for _ in range(times):
            (self.folder / "faults" / fault / uuid.uuid4().hex).touch()

    def is_due(self, fault):
        return any(self.folder.glob(f"faults/{fault}/*"))

    def suffers(self, fault):
        """Return whether this fault is due, and if so use up one of its occurrences."""
        for token in self.folder.glob(f"faults/{fault}/*"):
            with suppress(FileNotFoundError):
                token.unlink()
                return True
        return False

    def mend(self):
        shutil.rmtree(self.folder / "faults", ignore_errors=True)

    def clear(self):
        self.mend()
        for box in self.boxes():
            box.remove()
        for name in self.volumes():
            self.remove_volume(name)


class Box:
    """A sandbox. Each of its commands is a bubblewrap with the same `/tmp` and `/workspace`."""

    def __init__(self, folder):
        self.folder, self.id = folder, folder.name
        self.request = json.loads((folder / "request").read_text())

    def run_first(self, argv):
        process = self._spawn(self._confined(argv), "first", *[subprocess.DEVNULL] * 3)
        threading.Thread(target=process.wait, daemon=True).start()

    def run(self, argv):
        process = self._spawn(self._confined(argv), "other", *[subprocess.PIPE] * 3)
        # The service holds the pipes too, so a command learns nothing when its worker dies.
        holder = self._spawn(
            ["sleep", "infinity"], "other", process.stdout, process.stdin, subprocess.DEVNULL
        )
        return Command(process, holder)

    @property
    def first_has_ended(self):
        return any(self.folder.glob("processes/first *")) and not self._processes("first")

    def note(self, what):
        with open(self.folder / "notes", "a") as notes:
            notes.write(json.dumps(what) + "\n")

    def notes(self):
        with suppress(FileNotFoundError):
            return [json.loads(line) for line in (self.folder / "notes").read_text().splitlines()]
        return []

    def remove(self):
        with suppress(FileNotFoundError):  # first, so that no command starts in it meanwhile
            self.folder = self.folder.rename(self.folder.parents[1] / "drafts" / self.id)
        doomed = []
        for leader in self._processes("*"):
            with suppress(psutil.Error, ProcessLookupError):
                doomed += [leader, *leader.children()]
                os.killpg(leader.pid, signal.SIGKILL)
        eventually(lambda: not any(map(is_alive, doomed)), "the sandbox's processes to end")
        shutil.rmtree(self.folder, ignore_errors=True)

    def _processes(self, kind):
        found = []
        with suppress(FileNotFoundError):
            for path in self.folder.glob(f"processes/{kind} *"):
                _, pid, born = path.name.split()
                with suppress(psutil.Error, OSError):
                    if _birth_of(pid) == born and is_alive(process := psutil.Process(int(pid))):
                        found.append(process)
        return found

    def _spawn(self, argv, kind, stdin, stdout, stderr):
        process = subprocess.Popen(
            argv,
            bufsize=0,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            env={"PATH": PATH},
            start_new_session=True,
        )
        try:
            (self.folder / "processes" / f"{kind} {process.pid} {_birth_of(process.pid)}").touch()
        except FileNotFoundError:  # the sandbox has just been removed
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
        return process

    def _confined(self, argv):
        volume = self.request["volume"]
        workspace = self.folder.parents[1] / "volumes" / volume if volume else self.folder / "workspace"
        return [
            *(shutil.which("bwrap"), "--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL"),
            *(["--unshare-net"] if self.request["block_network"] else []),
            *(word for path in _SYSTEM for word in ("--ro-bind-try", path, path)),
            *("--proc", "/proc", "--dev", "/dev", "--dir", "/root", "--setenv", "HOME", "/root"),
            *("--bind", self.folder / "tmp", "/tmp", "--bind", workspace, "/workspace", "--chdir", "/"),
            *argv,
        ]


class Command:
    def __init__(self, process, holder):
        self.stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr
        self._process, self._holder = process, holder
        threading.Thread(target=self._reap, daemon=True).start()

    def write(self, data):
        while data:
            data = data[self.stdin.write(data) :]

    def end_input(self):
        self._holder.kill()
        self.stdin.close()

    def _reap(self):
        self._process.wait()
        self._holder.kill()
        self._holder.wait()


def _birth_of(pid):
    """Return a process's start time, which tells it from a later process with the same id."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
