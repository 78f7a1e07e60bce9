"""A root file system for containers, made from Debian's packages so that no registry is needed."""

import fcntl
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from support.machine import need

PACKAGES = (
    "apt,base-files,base-passwd,bash,coreutils,dash,findutils,git,grep,libpam-modules,"
    "python3,ripgrep,sed,util-linux"
)
SUITE = "bookworm"
# The packages are only unpacked, which is quick. This does the part of their setup that apt and su need.
SETUP = (
    'cd "$1"'
    " && cp usr/share/base-passwd/passwd.master etc/passwd"
    " && cp usr/share/base-passwd/group.master etc/group"
    ' && for it in auth account session; do echo "$it required pam_unix.so" > etc/pam.d/common-$it; done'
    " && rm -r usr/share/doc usr/share/locale usr/share/man"
)


def root_file_system():
    """Return the path of the file system's tar file. It is built once and kept between runs."""
    name = hashlib.sha256(f"{SUITE} {PACKAGES} {SETUP}".encode()).hexdigest()[:12]
    archive = Path(tempfile.gettempdir(), f"hermes-tasks-test-{os.getuid()}-{name}.tar")
    with open(archive.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not archive.exists():
            draft = archive.with_suffix(".draft.tar")
            options = ["--quiet", "--variant=extract", f"--include={PACKAGES}", f"--extract-hook={SETUP}"]
            subprocess.run([need("mmdebstrap"), *options, SUITE, draft], check=True)
            draft.rename(archive)
    return archive
