"""The simulated files and working directory of one command analysis."""

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase

from hermes_tasks.policy.commands.command import (
    DOWNLOADED,
    MAX_VALUE_CHARS,
    OUR_PROCESS,
    UNKNOWN,
    extract_markers,
    resolve_path,
)

_OUR_PID_FILE = re.compile(r"(hermes|gateway|celery).{0,100}\.pid$")
_SCRIPT_SUFFIX = re.compile(r"\.(sh|bash|bats|py|rb|pl|js|t)$")
_TEST_PATH = re.compile(r"(?!/|.*\.\.)(?=.*/).*(test|spec|bench|example)")
_SYSTEM_FOLDER = re.compile(r"/(etc|(usr/(local/)?)?s?bin)/")
_MAX_GLOB_CHARS = 300


class SimulatedFiles:
    """Remembers what a command line writes or downloads, so that running such a file can be analysed.

    The real filesystem is never read. `charge` takes the cost of a search from the analysis's budget.
    """

    def __init__(self, cwd: str, charge: Callable[[int], None]) -> None:
        self.cwd = cwd
        self._previous_cwd = cwd
        self._charge = charge
        self._contents: dict[str, str] = {}

    def change_directory(self, to: str) -> None:
        cwd = self._previous_cwd if to == "-" else resolve_path(to, self.cwd)
        self._previous_cwd = self.cwd
        self.cwd = cwd if len(cwd) <= MAX_VALUE_CHARS else UNKNOWN

    @contextmanager
    def restoring_cwd(self) -> Iterator[None]:
        cwd = self.cwd
        yield
        self.cwd = cwd

    def read(self, path: str) -> str:
        """Return the content of a file or URL, or "" for a file that the command line has not written."""
        if path.startswith(("http://", "https://")):
            return DOWNLOADED
        if content := self._contents.get(resolve_path(path, self.cwd)):
            return content
        return OUR_PROCESS if _OUR_PID_FILE.search(path) else ""

    def concatenate(self, paths: list[str]) -> str:
        """Return what `cat` would print for the paths."""
        texts = [self.read(path) or UNKNOWN for path in paths[:20]]
        self._charge(sum(map(len, texts)) // 10)
        return "\n".join(texts)

    def write(self, path: str, text: str, *, appends: bool = False) -> None:
        path = resolve_path(path, self.cwd)
        if appends and (earlier := self._contents.get(path, UNKNOWN)) not in (UNKNOWN, text):
            if len(earlier) <= MAX_VALUE_CHARS:
                text = f"{earlier}\n{text}"
            else:
                text = extract_markers(earlier) + text
        if path != "/dev/null":
            self._contents[path] = text

    def mark(self, path: str, marker: str) -> None:
        """Record that a file's whole content is `UNKNOWN` or `DOWNLOADED`."""
        self._contents[resolve_path(path, self.cwd)] = marker

    def pipe(self, text: str) -> str:
        """Return a new path from which `text` can be read, as for `<(command)`."""
        path = f"/dev/fd/{63 + len(self._contents)}"
        self._contents[path] = text
        return path

    def read_matching(self, glob: str) -> list[str]:
        """Return the content of each written file that `glob` matches."""
        if len(glob) > _MAX_GLOB_CHARS or not re.search(r"[*?[]", glob):
            return []
        self._charge(sum(map(len, self._contents)) // 10 + len(self._contents))
        glob = resolve_path(glob, self.cwd)
        return [text for path, text in self._contents.items() if fnmatchcase(path, glob)]

    def is_project_script(self, word: str) -> bool:
        """Return whether a name such as `tests/*.sh` or `./$name.py` means a script that already existed."""
        if len(word) > _MAX_GLOB_CHARS or _SYSTEM_FOLDER.match(word):
            return False
        glob = word.replace(UNKNOWN, "*")
        if any(it != UNKNOWN for it in self.read_matching(glob)):
            return False
        if not _SCRIPT_SUFFIX.search(word):
            return bool(_TEST_PATH.match(word))
        # A download may be in any folder, and may have any name if its URL is not known.
        downloads = [posixpath.basename(path) for path, text in self._contents.items() if text == DOWNLOADED]
        return not any(it == UNKNOWN or fnmatchcase(it, posixpath.basename(glob)) for it in downloads)
