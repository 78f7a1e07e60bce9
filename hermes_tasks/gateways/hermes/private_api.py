"""Every use of a private attribute of Hermes Agent, whose plugin API does not cover these needs.

Check this module first when a new release of Hermes breaks the plugin. `tests/hermes` runs it against Hermes.
"""

# ruff: noqa: SLF001

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tools.process_registry import ProcessSession, process_registry

from tools import approval, terminal_tool

# Approvals


def has_deny_rules() -> bool:
    return bool(approval._get_approval_config().get("deny"))


def match_deny_rule(command: str) -> Any:
    """Return the entry of Hermes' `approvals.deny` that matches the command, or None."""
    return approval._match_user_deny_rule(command)


def is_on_allowlist(command: object) -> bool:
    return bool(approval._command_matches_permanent_allowlist(command))


def get_approval_callback() -> Any:
    """Return the function with which the current thread prompts the user, or None."""
    return terminal_tool._get_approval_callback()


def get_chat_notifier(session_key: str) -> Any:
    """Return the function that posts a question in the session's chat, or None outside a chat gateway."""
    return approval._gateway_notify_cbs.get(session_key)


def ask_in_chat(session_key: str, notifier: Any, question: dict[str, Any]) -> Any:
    """Post an approval question, wait for the answer, and return the user's choice."""
    return approval._await_gateway_decision(session_key, notifier, question).get("choice")


def is_interactive_cli() -> bool:
    return bool(approval._is_interactive_cli())


def get_cron_approval_mode() -> Any:
    return approval._get_cron_approval_mode()


# Background processes


def add_process(entry: ProcessSession) -> None:
    with process_registry._lock:
        process_registry._prune_if_needed()
        process_registry._running[entry.id] = entry


def remove_process(process_id: str) -> None:
    with process_registry._lock:
        process_registry._running.pop(process_id, None)


def finish_process(entry: ProcessSession, exit_code: int, output: str) -> None:
    """Record the process's exit, which makes Hermes send the notice that the model asked for."""
    with entry._lock:
        entry.output_buffer, entry.exit_code, entry.exited = output, exit_code, True
    process_registry._move_to_finished(entry)


def mark_exit_polled(process_id: str) -> None:
    process_registry._poll_observed.add(process_id)


def mark_exit_consumed(process_id: str) -> None:
    process_registry._completion_consumed.add(process_id)


# Shutdown


def on_environment_cleanup(name: str, callback: Callable[[], None]) -> None:
    """Have `callback` called when Hermes cleans up its terminal environments, by posing as one of them."""
    terminal_tool._active_environments[name] = SimpleNamespace(cleanup=callback)
