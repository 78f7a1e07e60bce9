"""Hermes' part in approvals. The worker decides what needs one, so Hermes' own detectors are not run."""

import ast
from typing import Any

from agent.redact import redact_sensitive_text

from hermes_tasks.gateways.hermes import private_api
from hermes_tasks.model.approvals import ApprovalRequest
from tools import approval

_VALUE_MARK = "  | "


def find_deny_rule(tool: str, arguments: dict[str, Any]) -> str | None:
    """The entry of Hermes' `approvals.deny` that forbids the call."""
    commands = []
    if tool == "terminal":
        commands = [arguments.get("command")]
    elif tool == "execute_code":
        commands = _possible_commands(arguments.get("code"))
    rules = (private_api.match_deny_rule(it) for it in commands if isinstance(it, str))
    return next(filter(None, rules), None)


def _possible_commands(code: Any) -> list[Any]:
    """A program's calls never pass the gateway, so all that can be judged here is its constants."""
    if not private_api.has_deny_rules() or "terminal" not in str(code):
        return []
    try:
        return [it.value for it in ast.walk(ast.parse(code)) if isinstance(it, ast.Constant)]
    except (SyntaxError, TypeError, ValueError, RecursionError):  # the worker's Python may be newer
        return str(code).replace("'", '"').split('"')


def ask_user(request: ApprovalRequest) -> tuple[str, str]:
    """Gives the choice and who made it. Only the tool call's thread knows the way to the user."""
    command = request.arguments.get("command") if request.tool == "terminal" else None
    if approval.is_approval_bypass_active() or private_api.is_on_allowlist(command):
        return "once", "hermes:settings"
    subject, description = map(redact_sensitive_text, _format_request(request))
    session_key = approval.get_current_session_key()
    prompt = private_api.get_approval_callback()
    if notify := private_api.get_chat_notifier(session_key):
        question = {"command": subject, "description": description, "allow_permanent": True}
        question |= {"pattern_key": "hermes-tasks", "pattern_keys": ["hermes-tasks"]}
        choice = private_api.ask_in_chat(session_key, notify, question)
    elif prompt is not None or private_api.is_interactive_cli():
        choice = approval.prompt_dangerous_approval(subject, description, approval_callback=prompt)
    else:
        is_cron = approval.env_var_enabled("HERMES_CRON_SESSION")
        is_trusted = is_cron and private_api.get_cron_approval_mode() == "approve"
        return "once" if is_trusted else "deny", "hermes:unattended"
    return choice if choice in ("once", "session", "always") else "deny", "hermes:user"


def _format_request(request: ApprovalRequest) -> tuple[str, str]:
    """The arguments go where Hermes shows a command, since some chats cut that short."""
    place, *lines = request.text.split("\n")
    count = len(request.reasons)
    reasons, grant, arguments = lines[:count], lines[count : count + 1], lines[count + 1 :]
    if arguments[:1] == ["command:"] and all(it.startswith(_VALUE_MARK) for it in arguments[1:]):
        arguments = [it.removeprefix(_VALUE_MARK) for it in arguments[1:]]
    description = " ".join([*(it.removeprefix("Why: ") for it in reasons), f"({place})", *grant])
    return "\n".join(arguments) or request.tool, description
