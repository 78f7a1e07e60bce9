"""The guard in real child processes. The commands are only analysed, never run."""

import pytest

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.config.profiles import Profile
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload import inline
from hermes_tasks.offload.jobs import MIB
from hermes_tasks.policy.commands import bounded
from hermes_tasks.policy.commands.bounded import BoundedGuard, GuardInput
from hermes_tasks.policy.commands.guard import Guard, GuardContext

PADDING = "#" * bounded.MAX_INLINE_BYTES + "\n"
PIPELINE = "a|" * 200_000 + "a"
ASKS = {"rules": {"Destroy": {"programs": "terraform"}}}


def check(kind, text, cwd="/work", cancel_scope=None, **profile):
    guard_input = GuardInput(kind, Payload(text.encode()))
    return BoundedGuard(Profile(**profile), {}).check(guard_input, lambda: cwd, cancel_scope or CancelScope())


@pytest.mark.parametrize("padding", ["", PADDING], ids=["inline", "child"])
@pytest.mark.parametrize(
    ("kind", "text", "cwd", "decisions"),
    [
        ("shell", "ls", "/work", []),
        ("shell", "rm -rf $HOME", "/work", ["block"]),
        ("shell", "$TOOL a", "/work", ["ask"]),
        ("shell", "echo a > hosts", "/work", []),
        ("shell", "echo a > hosts", "/etc", ["ask"]),
        ("shell", "terraform plan", "/work", ["ask"]),
        ("python", "open('hosts', 'w')", "/work", []),
        ("python", "open('hosts', 'w')", "/etc", ["ask"]),
    ],
)
def test_the_findings_are_the_same_inline_and_in_a_child_process(padding, kind, text, cwd, decisions):
    found = check(kind, padding + text, cwd, approvals=ASKS)
    plainly = getattr(Guard(Profile(approvals=ASKS)), kind)(padding + text, GuardContext(lambda: cwd))
    assert (found, [it.decision for it in found[:1]]) == (plainly, decisions)


@pytest.mark.parametrize(
    ("limit", "value", "kind", "text"),
    [
        ("CPU_SECONDS", 0.05, "shell", PIPELINE),
        ("MEMORY_BYTES", 16 * MIB, "shell", PIPELINE),
        ("MEMORY_BYTES", 16 * MIB, "python", f"open; [{'1,' * 200_000}]"),
    ],
    ids=["time", "memory", "parser"],
)
@pytest.mark.parametrize(
    ("profile", "decision"),
    [
        ({}, "block"),
        ({"approvals": {"mode": "off"}, "command_allowlist": ["too_deep"]}, "block"),
        ({"terminal": {"backend": "docker"}, "approvals": ASKS}, "ask"),
    ],
)
def test_the_guard_fails_closed_when_out_of_time_or_memory(
    monkeypatch, limit, value, kind, text, profile, decision
):
    monkeypatch.setattr(bounded, limit, value)
    (finding,) = check(kind, text, **profile)
    assert (finding.decision, finding.rule[:9]) == (decision, "too_deep:")


def test_an_ordinary_command_waits_neither_for_other_work_nor_for_a_child(monkeypatch):
    monkeypatch.setattr(inline, "_MAX_TINY_CPU_SECONDS", 1)  # longer than a garbage collection
    monkeypatch.delattr(bounded, "run_in_child")
    with inline._slot:
        assert [it.decision for it in check("shell", "cd a && echo a > hosts; rm -r b")] == ["ask"]


def test_a_cancel_raises_instead_of_giving_a_finding():
    cancel_scope = CancelScope()
    cancel_scope.cancel_after(0.05, "deadline")
    with pytest.raises(CallFailedError) as raised:
        check("shell", PIPELINE, cancel_scope=cancel_scope)
    assert (raised.value.code, raised.value.details["started"]) == ("timeout", False)
