"""The person's own terminal while it is connected to a shell: its mode, its size and its keys."""

import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self

STDIN, STDOUT, STDERR = 0, 1, 2
_DEFAULT_SIZE = (24, 80)
_READ_BYTES = 16 * 1024
# Leaves the alternate screen, shows the cursor, and turns off colours, application keys, the mouse, focus
# reports and bracketed paste.
_RESET_MODES = b"\x1b[?1047l\x1b[?25h\x1b[0m\x1b[?1l\x1b>\x1b[?1000;1002;1003;1006l\x1b[?1004l\x1b[?2004l\r\n"


def get_size() -> tuple[int, int]:
    """Return the terminal's rows and columns. A terminal that has no size gets a usual one."""
    rows, columns = termios.tcgetwinsize(STDIN)
    return (rows, columns) if rows and columns else _DEFAULT_SIZE


def write_all(fd: int, data: bytes) -> None:
    """Write all of `data`, even if another process has made the descriptor non-blocking."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            select.select([], [fd], [])


class EscapeFilter:
    """Finds `~.` at the start of a line, which disconnects, as in ssh. `~~` there stands for one tilde."""

    def __init__(self) -> None:
        self.is_disconnected = False
        self._is_line_start = True
        self._holds_tilde = False

    def filter(self, keys: bytes) -> bytes:
        """Return the keys to send on."""
        passed = bytearray()
        for key in keys:
            if self._holds_tilde:
                self._holds_tilde = False
                if key == ord("."):
                    self.is_disconnected = True
                    break
                if key != ord("~"):
                    passed += b"~"
            elif self._is_line_start and key == ord("~"):
                self._holds_tilde = True
                continue
            passed.append(key)
            self._is_line_start = key in b"\r\n"
        return bytes(passed)


class LocalTerminal:
    """Passes on the terminal's keys and sizes from a thread, once `start` has put it in raw mode.

    Use it as a context manager, in the main thread. It restores the terminal on exit. Unless the block has
    set `has_ended_cleanly`, it also resets the modes that a program in the shell may have left on.
    """

    def __init__(
        self,
        send_keys: Callable[[bytes], object],
        send_size: Callable[[int, int], object],
        has_room: Callable[[], bool],
    ) -> None:
        self.has_ended_cleanly = False
        self._send_keys = send_keys
        self._send_size = send_size
        self._has_room = has_room
        self._cleanup = ExitStack()
        self._is_started = self._is_stopping = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopping = True
        self._cleanup.close()

    @property
    def is_started(self) -> bool:
        return self._is_started

    def start(self) -> None:
        """Enter raw mode, in which Ctrl-C and Ctrl-Z are keys like any other. Keep what was typed ahead."""
        cleanup, self._is_started = self._cleanup, True
        cleanup.callback(self._restore, termios.tcgetattr(STDIN))
        tty.setraw(STDIN, termios.TCSADRAIN)
        signals, wakeup = os.pipe()
        cleanup.callback(os.close, signals)
        cleanup.callback(os.close, wakeup)
        os.set_blocking(wakeup, False)

        def wake(signum: int, _frame: object = None) -> None:
            with suppress(BlockingIOError):
                os.write(wakeup, bytes([signum]))

        for signum in (signal.SIGWINCH, signal.SIGCONT):
            cleanup.callback(signal.signal, signum, signal.signal(signum, wake))
        wake(signal.SIGWINCH)  # the size may have changed while the shell was starting
        thread = threading.Thread(target=self._read, args=(signals,), name="keyboard", daemon=True)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(wake, 0)

    def _restore(self, settings: list[int | list[bytes | int]]) -> None:
        with suppress(OSError, termios.error):  # the terminal may be gone
            termios.tcsetattr(STDIN, termios.TCSANOW, settings)
            if not self.has_ended_cleanly and os.isatty(STDOUT):
                write_all(STDOUT, _RESET_MODES)

    def _read(self, signals: int) -> None:
        with suppress(OSError, termios.error):  # the terminal is gone
            self._pass_on_input(signals)
        if not self._is_stopping:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _pass_on_input(self, signals: int) -> None:
        """Return when the person disconnects, the terminal closes or the shell has ended."""
        escapes = EscapeFilter()
        while not escapes.is_disconnected:
            has_room = self._has_room()
            ready = select.select(
                [signals, STDIN] if has_room else [signals], [], [], None if has_room else 0.05
            )[0]
            if self._is_stopping:
                return
            if signals in ready:
                if signal.SIGCONT in os.read(signals, 4096):  # a shell resets the mode of a job that it stops
                    tty.setraw(STDIN, termios.TCSANOW)
                self._send_size(*get_size())
            if STDIN in ready:
                if not (keys := os.read(STDIN, _READ_BYTES)):
                    return
                self._send_keys(escapes.filter(keys))
