"""The digest by which an approval is bound to a session's variables, functions and aliases."""

import subprocess

import pytest

from hermes_tasks.guest.shell_state import SAVE_STATE, STATE_FD, ShellState


@pytest.mark.parametrize(
    ("command", "is_change"),
    [
        ("cd /; unexported=1", False),
        ("export ADDED=1", True),
        ("unset GIVEN", True),
        ("alias listed=ls", True),
        ("imported() { echo other; }", True),
    ],
)
def test_only_what_a_command_has_changed_counts(tmp_path, command, is_change):
    initial = ShellState(str(tmp_path), {"PATH": "/bin", "GIVEN": "1", "BASH_FUNC_imported%%": "() { :; }"})
    shell = initial.copy(str(tmp_path))
    before = shell.start_state(pty=False)
    script = f"exec {STATE_FD}>&1; {command}; {SAVE_STATE}"
    saved = subprocess.check_output(
        [shell.bash(), "-c", script], env=before.variables, stdin=subprocess.DEVNULL
    )
    assert shell.apply_saved_state(saved, before, [], cwd=str(tmp_path))
    assert bool(shell.digest_changes(initial)) == is_change
