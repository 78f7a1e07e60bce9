"""Finds the files that the programs on a PATH need, without the projects and credentials beside them."""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

_PROGRAM_FOLDERS = ("bin", "sbin", "libexec", "shims")
_PREFIX_PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share", "pyvenv.cfg")
_VERSION_MANAGER_PARTS = ("versions", "version", "installs", "plugins", "*.d")
# A folder that has one of these holds nothing but conda, Go, a JDK, Maven or Homebrew.
_INSTALLATION_MARKS = ("conda-meta", "pkg/tool", "lib/jvm.cfg", "bin/m2.conf", "Cellar")
_PROJECT_MARKS = (".git", ".env", "pyproject.toml", "requirements.txt")
_DISTRIBUTION_FOLDERS = ("/usr/bin", "/usr/sbin")
_INTERPRETER = re.compile(rb"""(?:\A#! *|\bexec'? +["']?)(/[^\s"'$]+)""")
_VENV_HOME = re.compile(r"^home *= *(/.+)$", re.M)
_SCRIPT_HEAD_BYTES = 1024


def find_required_paths(search_path: str, programs: Iterable[str]) -> list[Path]:
    """Return the files and folders that are needed to run `programs` and those on `search_path`."""
    folders = [it for it in dict.fromkeys(search_path.split(":")) if os.path.isabs(it) and os.path.isdir(it)]
    # The times are part of the cache's key, so that a program that is installed later is found.
    found = _search(tuple((it, os.stat(it).st_mtime_ns) for it in folders), tuple(programs))
    return [*filter(os.path.exists, found)]  # a symlink's target may have gone since the search


def has_program_header(path: Path) -> bool:
    """Return whether a file starts like a script or a binary. In a copy from Windows, all are executable."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))
    return False


@lru_cache(16)
def _search(folders: tuple[tuple[str, int], ...], programs: tuple[str, ...]) -> list[Path]:
    waiting = [*map(Path, programs)]
    for folder in (Path(it) for it, _ in folders):
        waiting += _entries(folder)
    seen: set[Path] = set()
    by_folder: dict[Path, list[Path]] = {}
    while waiting:
        if (program := waiting.pop()) in seen or not _is_program(program):
            continue
        seen.add(program)
        if program.parent not in by_folder:
            by_folder[program.parent] = []
            waiting += _base_pythons(program.parent.parent)
        by_folder[program.parent].append(program)
        waiting += _next_programs(program)
    needed: list[Path] = []
    for folder, found in by_folder.items():
        needed += _installation(folder) or filter(has_program_header, found)
    return list(dict.fromkeys(needed))


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def _is_program(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _next_programs(program: Path) -> Iterator[Path]:
    """Yield the target of a program that is a symlink, or the programs that a script runs."""
    with suppress(OSError):
        real_folder = program.parent.resolve()
        if program.is_symlink():
            yield Path(os.path.normpath(real_folder / program.readlink()))
        elif real_folder != program.parent:
            yield real_folder / program.name
        elif str(real_folder) not in _DISTRIBUTION_FOLDERS:
            with program.open("rb") as file:
                head = file.read(_SCRIPT_HEAD_BYTES)
            if head.startswith(b"#!"):
                yield from (Path(os.path.normpath(os.fsdecode(it))) for it in _INTERPRETER.findall(head))


def _base_pythons(prefix: Path) -> list[Path]:
    """Return the base interpreters of a virtual environment, which may hold copies instead of symlinks."""
    with suppress(OSError):
        if home := _VENV_HOME.search((prefix / "pyvenv.cfg").read_text(errors="replace")):
            return list(Path(home[1].strip()).glob("python3*"))
    return []


def _is_application(folder: Path) -> bool:
    """Return whether a folder holds a program that comes with its own libraries, as Chrome does."""
    names = [it.name for it in _entries(folder)]
    is_project = folder == Path.home() or any(it in _PROJECT_MARKS for it in names)
    return not is_project and bool(fnmatch.filter(names, "lib*.so*"))


def _installation(folder: Path) -> list[Path]:
    """Return what was installed with the programs in a folder, or nothing if they stand alone."""
    if "node_modules" in folder.parts:
        return [Path(*folder.parts[: folder.parts.index("node_modules") + 1])]
    if folder.name not in _PROGRAM_FOLDERS:
        return [folder] if _is_application(folder) else []
    prefix = folder.parent
    if prefix == Path.home():
        return [folder]
    if any(os.path.exists(prefix / mark) for mark in _INSTALLATION_MARKS) and prefix.name != "local":
        return [prefix]
    parts = [*_PREFIX_PARTS, *(_VERSION_MANAGER_PARTS if folder.name == "shims" else ())]
    if prefix.name == ".local":  # where `share` has the user's keyrings and histories
        parts.remove("share")
    return [folder, *(path for part in parts for path in prefix.glob(part))]
