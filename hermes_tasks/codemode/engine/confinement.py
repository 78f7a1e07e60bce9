"""Confines a program's process with rlimits and seccomp.

The kernel enforces these, so no program can catch them.
"""

import ctypes
import faulthandler
import os
import platform
import resource
import signal
import struct
import sys
from collections.abc import Callable

_LINUX = sys.platform == "linux"
_SECCOMP, _NO_NEW_PRIVS = 22, 38
_SA_ONSTACK = 0x08000000
# For each architecture, its audit number and the numbers of these system calls: read, write, mmap, munmap,
# mremap, mprotect, madvise, brk, futex, clock_gettime, gettimeofday, getrusage, exit_group, pread64.
_ALLOWED_SYSCALLS = {
    "x86_64": (0xC000003E, (0, 1, 9, 11, 25, 10, 28, 12, 202, 228, 96, 98, 231, 17)),
    "aarch64": (0xC00000B7, (63, 64, 222, 215, 216, 226, 233, 214, 98, 113, 169, 165, 94, 67)),
}
_MACHINE_SYSCALLS = _ALLOWED_SYSCALLS.get(platform.machine()) if _LINUX and sys.maxsize > 2**32 else None
_libc = ctypes.CDLL(None)


def _build_seccomp_filter(machine: int, calls: tuple[int, ...]) -> bytes:
    """Return a BPF program that allows `calls` on this architecture, and fails all others with EPERM."""
    load, jump_if_equal, return_action, allow, refuse = 0x20, 0x15, 0x06, 0x7FFF0000, 0x00050001
    steps = [(load, 0, 0, 4), (jump_if_equal, 0, len(calls) + 1, machine), (load, 0, 0, 0)]
    steps += [(jump_if_equal, len(calls) - index, 0, call) for index, call in enumerate(calls)]
    return b"".join(
        struct.pack("HBBI", *it)
        for it in (*steps, (return_action, 0, 0, refuse), (return_action, 0, 0, allow))
    )


_FILTER = ctypes.create_string_buffer(_build_seccomp_filter(*_MACHINE_SYSCALLS) if _MACHINE_SYSCALLS else b"")
_FILTER_HEAD = ctypes.create_string_buffer(struct.pack("HP", len(_FILTER) // 8, ctypes.addressof(_FILTER)))


def prepare() -> None:
    """Do the part of the confinement that does not depend on the program."""
    _prctl(_NO_NEW_PRIVS, 1)
    if _MACHINE_SYSCALLS:
        # On a stack overflow, exit with the signal's number. A real crash would be written to the kernel's
        # log.
        faulthandler.enable()  # this installs the alternate signal stack that the handler needs
        exit_handler = ctypes.cast(_libc._exit, ctypes.c_void_p).value
        _libc.sigaction(signal.SIGSEGV, struct.pack("P128xiP", exit_handler, _SA_ONSTACK, 0), None)


def confine(cpu_seconds: float, stack_bytes: int) -> None:
    """Apply the limits. From now on, the process can only compute and use the socket that it already has."""
    hard_limit = resource.getrlimit(resource.RLIMIT_STACK)[1]
    stack = stack_bytes if hard_limit == resource.RLIM_INFINITY else min(stack_bytes, hard_limit)
    resource.setrlimit(resource.RLIMIT_STACK, (stack, stack))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    if not (_MACHINE_SYSCALLS and _prctl(_SECCOMP, 2, ctypes.addressof(_FILTER_HEAD))):
        for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC, resource.RLIMIT_FSIZE):
            resource.setrlimit(kind, (0, 0))


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if _LINUX else 1)


def open_peak_size_reader() -> Callable[[], int]:
    """Return a function that reads this process's peak virtual size, which includes untouched memory."""
    if not _LINUX:
        return peak_bytes
    status = os.open("/proc/self/status", os.O_RDONLY)
    return lambda: int(os.pread(status, 4096, 0).partition(b"VmPeak:")[2].split(None, 1)[0]) * 1024


def _prctl(option: int, *values: int) -> bool:
    return _LINUX and _libc.prctl(option, *map(ctypes.c_ulong, (*values, 0, 0, 0)[:4])) == 0
