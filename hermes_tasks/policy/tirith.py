"""Checks a command with the external `tirith` scanner, if it is installed."""

import json
import logging
import os
import shutil
import subprocess
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

from hermes_tasks.common.budget import reserve
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import CHUNK_BYTES, Payload
from hermes_tasks.common.text import shorten
from hermes_tasks.config.security import Security
from hermes_tasks.policy.findings import Finding, digest
from hermes_tasks.policy.timeouts import run_with_timeout

# Without `--no-daemon`, tirith's daemon would log the command according to its own settings.
_ARGUMENTS = ["check", "--json", "--non-interactive", "--no-daemon", "--shell", "posix"]
_NOT_UNDERSTOOD = "tirith:analysis_incomplete"
_MAX_REPORT_BYTES = 4 * 1024 * 1024
logger = logging.getLogger(__name__)


def find_executable(security: Security) -> str | None:
    """Return tirith's path, or None if it is disabled or not installed.

    A path that the operator configured is returned even if it does not exist, so that scans fail visibly.
    """
    if not security.tirith_enabled:
        return None
    path = security.tirith_path
    return shutil.which(path) if path == "tirith" else os.path.expanduser(path)


def scan(program: str, command: Payload, seconds: float, cancel_scope: CancelScope) -> list[Finding]:
    """Return tirith's findings. They only ever ask for approval, because we do not control its rules."""
    try:
        done = run_with_timeout(partial(_run_scanner, program, command, seconds), seconds + 1, cancel_scope)
        # Parse the report first: a version that ignores stdin also exits with 0, but prints no report.
        with reserve(10 * done.stdout.size, cancel_scope):
            found = [
                (shorten(it["title"], 200), it["rule_id"])
                for it in json.loads(done.stdout.read())["findings"][:20]
            ]
        if done.returncode == 0:
            return []
        if done.returncode not in (1, 2, 3) or not found:
            raise ValueError(f"it exited with {done.returncode}")
        return [Finding("ask", f"Tirith reports: {title}.", f"tirith:{rule}", True) for title, rule in found]
    except (OSError, subprocess.TimeoutExpired, ValueError, LookupError, TypeError) as error:
        cancel_scope.raise_if_cancelled()
        logger.warning("Tirith failed with %s, so a person is asked.", type(error).__name__)
        return [Finding("ask", "The tirith scanner failed.", f"tirith:{digest(command)}")]


def narrow_grant(command: Payload, finding: Finding) -> Finding:
    """Limit a grant for an incomplete analysis to this command, since unrelated commands share the rule."""
    is_vague = finding.rule == _NOT_UNDERSTOOD
    return finding._replace(rule=f"{finding.rule}:{digest(command)}") if is_vague else finding


def _run_scanner(program: str, command: Payload, seconds: float) -> subprocess.CompletedProcess[Payload]:
    session = uuid.uuid4().hex
    try:
        # Use files, because both the command and a report that quotes it can be large.
        with TemporaryFile() as given, TemporaryFile() as report:
            given.writelines(command.chunks())
            given.seek(0)
            done = subprocess.run(
                [program, *_ARGUMENTS],
                stdin=given,
                stdout=report,
                stderr=subprocess.DEVNULL,
                timeout=seconds,
                env=os.environ | {"TIRITH_LOG": "0", "TIRITH_SESSION_ID": session},
            )
            if report.seek(0, os.SEEK_END) > _MAX_REPORT_BYTES:
                raise ValueError("its report is too long")
            report.seek(0)
            output = Payload(iter(partial(report.read, CHUNK_BYTES), b""))
            return subprocess.CompletedProcess(done.args, done.returncode, output)
    finally:
        # Even with its log off, tirith copies a flagged command into these files, and no setting stops that.
        record = _folder("XDG_STATE_HOME", "~/.local/state") / "sessions" / f"{session}.json"
        last = _folder("XDG_DATA_HOME", "~/.local/share") / "last_trigger.json"
        for path in (record, record.with_suffix(".json.lock"), last):
            with suppress(OSError):
                path.unlink()


def _folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or os.path.expanduser(default), "tirith")
