"""Applies Hermes' deny rules, and asks for approvals through Hermes' own prompts.

The worker decides which calls need approval, so Hermes' detectors of dangerous commands are not run.
"""

import ast
from typing import Any

from agent.redact import redact_sensitive_text

from hermes_tasks.common.python_syntax import parse_python
from hermes_tasks.gateways.hermes import private_api
from hermes_tasks.model.approvals import ApprovalRequest
from tools import approval

_VALUE_MARK = "  | "


def find_deny_rule(tool: str, arguments: dict[str, Any]) -> str | None:
    """Return the entry of Hermes' `approvals.deny` that forbids the call, or None."""
    commands = []
    if tool == "terminal":
        commands = [arguments.get("command")]
    elif tool == "execute_code":
        commands = _possible_commands(arguments.get("code"))
    rules = (private_api.match_deny_rule(it) for it in commands if isinstance(it, str))
    return next(filter(None, rules), None)


def _possible_commands(code: Any) -> list[Any]:
    """Return a program's constants, any of which it might run as a command.

    A program's nested calls never pass through the gateway, so this is all that can be checked here.
    """
    if not private_api.has_deny_rules() or "terminal" not in str(code):
        return []
    try:
        return [it.value for it in ast.walk(parse_python(code)) if isinstance(it, ast.Constant)]
    # The worker's Python may be newer and accept it, so fall back to splitting at quotes.
    except (SyntaxError, TypeError, ValueError, RecursionError):
        return str(code).replace("'", '"').split('"')


def ask_user(request: ApprovalRequest) -> tuple[str, str]:
    """Get an answer from Hermes' settings or from the user. Return the choice and who made it.

    Call this on the tool call's thread, because Hermes keeps the route to the user in that thread's state.
    """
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
        return ("once" if is_trusted else "deny"), "hermes:unattended"
    if choice not in ("once", "session", "always"):
        choice = "deny"
    return choice, "hermes:user"


def _format_request(request: ApprovalRequest) -> tuple[str, str]:
    """Split the request's text into the command and the description that Hermes' prompts show.

    The arguments, which can be long, go in the command, because that is the part that some chats truncate.
    """
    heading, *lines = request.text.split("\n")
    count = len(request.reasons)
    reasons, grant, arguments = lines[:count], lines[count : count + 1], lines[count + 1 :]
    if arguments[:1] == ["command:"] and all(it.startswith(_VALUE_MARK) for it in arguments[1:]):
        arguments = [it.removeprefix(_VALUE_MARK) for it in arguments[1:]]
    description = " ".join([*(it.removeprefix("Why: ") for it in reasons), f"({heading})", *grant])
    return "\n".join(arguments) or request.tool, description
