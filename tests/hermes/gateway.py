"""Runs in Hermes Agent's environment. It executes each input line as Python, and replies with one line."""

import json
import os
import sys
import threading
import traceback

from hermes_cli import plugins

replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
plugins.discover_plugins()  # before Hermes' own tools are imported, as its command line does

import model_tools  # noqa: E402
from tools.process_registry import process_registry  # noqa: E402
from tools.registry import registry  # noqa: E402

from tools import approval, interrupt, terminal_tool  # noqa: E402, F401

asked, results = [], {}


def call(tool, arguments, session, **options):
    return json.loads(
        model_tools.handle_function_call(tool, arguments, session, session_id=session, **options)
    )


def start(tool, arguments, session):
    thread = threading.Thread(target=lambda: results.update({session: call(tool, arguments, session)}))
    thread.start()
    return thread.ident


def chat(key, *choices):
    """Make the following calls come from a chat, whose user gives these answers to approval requests."""
    from gateway.session_context import set_session_vars

    def notify(question):
        asked.append(question)
        approval.resolve_gateway_approval(key, answers.pop(0))

    answers = list(choices)
    set_session_vars(platform="telegram", chat_id="7", session_key=key)
    approval.register_gateway_notify(key, notify)


def notices(key):
    return [text for _, text in process_registry.drain_notifications(key)]


def add_tool(name, toolset, handler):
    schema = {"description": f"The {name} tool.", "parameters": {"type": "object"}}
    registry.register(name, toolset, schema, handler)


def turn(url, session, toolsets):
    from run_agent import AIAgent

    agent = AIAgent(
        base_url=url,
        api_key="none",
        model="scripted",
        provider="custom",
        session_id=session,
        enabled_toolsets=toolsets,
        quiet_mode=True,
        skip_context_files=True,
        skip_memory=True,
    )
    return agent.run_conversation("Begin.")["final_response"]


def reset():
    from gateway.session_context import clear_session_vars

    clear_session_vars([])
    terminal_tool.set_approval_callback(None)
    asked.clear()


for line in sys.stdin:
    *statements, expression = json.loads(line).strip().split("\n")
    try:
        exec("\n".join(statements))
        reply = {"value": eval(expression)}
    except Exception:
        reply = {"error": traceback.format_exc()}
    print(json.dumps(reply, default=repr), file=replies, flush=True)
