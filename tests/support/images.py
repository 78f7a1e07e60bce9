"""A root file system for containers, made from Debian's packages so that no registry is needed."""

import fcntl
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from support.machine import need

PACKAGES = "base-files,bash,coreutils,dash,findutils,grep,python3,ripgrep,sed,util-linux"
SUITE = "bookworm"


def root_file_system():
    """A tar file. It is kept between runs, and test processes take turns to make it."""
    name = hashlib.sha256(f"{SUITE} {PACKAGES}".encode()).hexdigest()[:12]
    archive = Path(tempfile.gettempdir(), f"hermes-tasks-test-{os.getuid()}-{name}.tar")
    with open(archive.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not archive.exists():
            draft = archive.with_suffix(".draft.tar")
            options = ["--quiet", "--variant=extract", f"--include={PACKAGES}"]
            subprocess.run([need("mmdebstrap"), *options, SUITE, draft], check=True)
            draft.rename(archive)
    return archive
