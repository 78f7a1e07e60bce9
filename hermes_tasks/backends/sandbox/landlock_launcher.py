"""A script that restricts itself with Landlock and then executes a command. It imports nothing of ours.

Its first argument is a JSON file with the paths for each kind of access. The other arguments are the command.
"""

import ctypes
import errno
import json
import os
import stat
import struct
import sys

# The first version of Landlock that has each of these.
RENAME_ABI, TRUNCATE_ABI, DEVICE_ABI, SIGNAL_ABI, UNIX_SOCKET_ABI = 2, 3, 5, 6, 9

_EXECUTE, _WRITE, _READ, _LIST, _REMOVE_DIR, _REMOVE_FILE, _MAKE_CHAR, _MAKE_DIR, _MAKE_FILE = (
    1 << bit for bit in range(9)
)
_MAKE_BLOCK, _REFER, _TRUNCATE, _IOCTL, _CONNECT = (1 << bit for bit in (11, 13, 14, 15, 16))
_ALL = (1 << 17) - 1
_ADDED_IN = {_REFER: RENAME_ABI, _TRUNCATE: TRUNCATE_ABI, _IOCTL: DEVICE_ABI, _CONNECT: UNIX_SOCKET_ABI}
_FILE_RIGHTS = _EXECUTE | _WRITE | _READ | _TRUNCATE | _IOCTL | _CONNECT
_ACCESS = {
    "read": _EXECUTE | _READ | _LIST,
    "write": _ALL & ~(_MAKE_CHAR | _MAKE_BLOCK),
    "device": _READ | _WRITE | _TRUNCATE | _IOCTL,
    "shared": _READ | _WRITE | _TRUNCATE | _MAKE_FILE | _REMOVE_FILE,
}
_ABSTRACT_SOCKETS_AND_SIGNALS = 0b11
_IO_URING_SETUP, _OPENAT2, _CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 425, 437, 444, 445, 446
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 22, 38
_CAPABILITY_VERSION, _CAP_DAC_OVERRIDE = 0x20080522, 1 << 1
_AF_UNIX, _SOCK_DGRAM, _SOCKET_TYPE_MASK = 1, 2, 0xF
_MACHINES = {
    "x86_64": {"audit": 0xC000003E, "socket": 41, "truncate": 76, "openat": 257, "open": 2},
    "aarch64": {"audit": 0xC00000B7, "socket": 198, "truncate": 45, "openat": 56},
}
_libc = ctypes.CDLL(None, use_errno=True)
Instruction = tuple[int, int, int, int]


def abi() -> int:
    """Return the kernel's Landlock ABI version, or 0 if it has no Landlock."""
    if sys.platform != "linux":
        return 0
    return max(0, int(_libc.syscall(*map(ctypes.c_long, (_CREATE_RULESET, 0, 0, 1)))))


def machine() -> dict[str, int] | None:
    """Return this architecture's system call numbers for a seccomp filter, if they are known."""
    return _MACHINES.get(os.uname().machine) if sys.maxsize > 2**32 else None


def _call(name: str, *arguments: int | bytes) -> int:
    result = getattr(_libc, name)(*(ctypes.c_long(it) if isinstance(it, int) else it for it in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def _restrict_files(rules: dict[str, list[str]], version: int) -> None:
    handled = _ALL & ~sum(right for right, first in _ADDED_IN.items() if version < first)
    attributes = struct.pack("QQQ", handled, 0, _ABSTRACT_SOCKETS_AND_SIGNALS if version >= SIGNAL_ABI else 0)
    ruleset = _call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for kind, paths in rules.items():
        for path in paths:
            try:
                fd = os.open(path, os.O_PATH)
            except OSError:  # the path is gone or inaccessible, so there is nothing to allow
                continue
            allowed = _ACCESS[kind] & handled & (_ALL if stat.S_ISDIR(os.fstat(fd).st_mode) else _FILE_RIGHTS)
            _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, fd), 0)
            os.close(fd)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _filter(numbers: dict[str, int], version: int) -> list[Instruction]:
    """Return a seccomp program that refuses the system calls which would get around an older Landlock."""
    load, mask, if_equal, if_at_least, ret = 0x20, 0x54, 0x15, 0x35, 0x06
    allow = (ret, 0, 0, 0x7FFF0000)
    refuse = (ret, 0, 0, 0x50000 | errno.EACCES)
    no_such_call = (ret, 0, 0, 0x50000 | errno.ENOSYS)

    def argument(index: int) -> Instruction:
        return load, 0, 0, 16 + 8 * index

    def truncating_without_write(flags: int) -> list[Instruction]:
        reading, neither = os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | os.O_ACCMODE
        tests = [(mask, 0, 0, neither), (if_equal, 1, 0, reading), (if_equal, 0, 1, neither)]
        return [argument(flags), *tests, refuse, allow]

    # Through Docker's socket or the user's D-Bus, a session could run commands outside the sandbox. Datagram
    # sockets stay allowed, because programs use one to call tools.
    is_unix = [argument(0), (if_equal, 0, 4, _AF_UNIX)]
    is_datagram = [argument(1), (mask, 0, 0, _SOCKET_TYPE_MASK), (if_equal, 1, 0, _SOCK_DGRAM)]
    checks = {numbers["socket"]: [*is_unix, *is_datagram, refuse, allow], _IO_URING_SETUP: [no_such_call]}
    if version < TRUNCATE_ABI:
        checks |= {numbers["truncate"]: [refuse], _OPENAT2: [no_such_call]}
        for name, flags in (("open", 1), ("openat", 2)):
            if name in numbers:
                checks[numbers[name]] = truncating_without_write(flags)
    # A 32-bit program has other numbers for the same calls.
    program = [(load, 0, 0, 4), (if_equal, 1, 0, numbers["audit"]), no_such_call]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), no_such_call]
    for number, check in checks.items():
        program += [(if_equal, 0, len(check), number), *check]
    return [*program, allow]


def _restrict_system_calls(numbers: dict[str, int], version: int) -> None:
    program = _filter(numbers, version)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in program))
    _call("prctl", _PR_SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def _main() -> None:
    with open(sys.argv[1], "rb") as file:
        config, command = json.load(file), sys.argv[2:]
    try:
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _restrict_files(config["rules"], config["abi"])
        if config["abi"] < UNIX_SOCKET_ABI:
            _restrict_system_calls(_MACHINES[os.uname().machine], config["abi"])
        kept = _CAP_DAC_OVERRIDE if config["override"] else 0
        _call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), struct.pack("6I", kept, kept, 0, 0, 0, 0))
    except OSError as error:
        sys.exit(f"ERROR: Landlock could not be applied: {error.strerror}")
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")


if __name__ == "__main__":
    _main()
