"""Registers the fleet's background processes with Hermes, so that its notices and `/stop` work for them."""

import threading
import time
from contextlib import suppress
from typing import Any

from gateway.session_context import async_delivery_supported, get_session_env
from tools.approval import get_current_session_key
from tools.process_registry import ProcessSession, process_registry

from hermes_tasks import Session
from hermes_tasks.gateways.hermes import private_api
from hermes_tasks.model.errors import BrokerUnavailableError, HermesTasksError
from hermes_tasks.model.events import ProcessExited, ProcessMatched
from hermes_tasks.model.result import Result

WATCH_INTERVAL = 5
"""How often Hermes' chat gateway checks whether a process has exited."""
_CHAT_FIELDS = ("platform", "chat_id", "thread_id", "user_id", "user_name", "message_id")
_NO_NOTICES = "No notice can reach this session after its turn. Use the process tool to poll or wait."


def register_process(
    session: Session, arguments: dict[str, Any], result: Result, caller: dict[str, str]
) -> Result:
    """Mirror a newly started process in Hermes, and return the result to show to the model.

    The router always asks the worker for an exit event, whatever the model's `arguments` say. The returned
    result is corrected to match those arguments, and to say so if Hermes cannot deliver notices.
    """
    value, can_notify = dict(result.value), async_delivery_supported()
    wants_exit = bool(arguments.get("notify_on_complete"))
    if not wants_exit:
        del value["notify_on_complete"]
    if not can_notify and (value.pop("watch_patterns", None) or wants_exit):
        value |= {"notify_on_complete": False, "notify_unsupported": _NO_NOTICES}
    # A repeated call returns a process that is already known.
    if process_registry.get(value["session_id"]) is None:
        ProcessMirror(session, str(arguments["command"]), value, caller).start()
    return result.model_copy(update={"value": value})


def mark_exit_seen(arguments: dict[str, Any], result: Result) -> None:
    """After a `process` call, stop Hermes from sending a notice of an exit that the model has just seen."""
    entry = process_registry.get(str(arguments.get("session_id")).strip())
    if entry is None or not isinstance(entry.env_ref, ProcessMirror) or not isinstance(result.value, dict):
        return
    if (status := result.value.get("status")) == "not_found":
        entry.env_ref.drop()
    elif status in ("exited", "killed", "already_exited"):
        if arguments.get("action") == "poll":
            private_api.mark_exit_polled(entry.id)
        else:
            private_api.mark_exit_consumed(entry.id)


class ProcessMirror:
    """Keeps one entry of Hermes' process registry in step with a background process on a worker.

    The mirror also poses as the entry's environment, so that Hermes can kill the process through `execute`.
    """

    def __init__(
        self, session: Session, command: str, started: dict[str, Any], caller: dict[str, str]
    ) -> None:
        self._session = session
        self._chat = {name: get_session_env(f"HERMES_SESSION_{name.upper()}", "") for name in _CHAT_FIELDS}
        # When Hermes closes an agent, it kills the entries whose `task_id` is that agent's session id. A
        # one-shot run wants that. A chat does not, because its agent is also closed whenever it drops out of
        # Hermes' cache.
        is_one_shot = not async_delivery_supported() and self._chat["platform"] != "api_server"
        self._entry = ProcessSession(
            id=started["session_id"],
            command=command,
            task_id=caller["session_id"] if is_one_shot else "hermes-tasks",
            session_key=get_current_session_key(default="") or caller["task_id"],
            pid=started["pid"],
            pid_scope="sandbox",
            env_ref=self,
            started_at=time.time(),
            notify_on_complete=started.get("notify_on_complete", False),
            watch_patterns=started.get("watch_patterns", []),
        )
        self._chat |= {"session_id": self._entry.id, "session_key": self._entry.session_key}

    def start(self) -> None:
        private_api.add_process(self._entry)
        if self._entry.notify_on_complete and self._chat["platform"]:
            watcher = {**self._chat, "check_interval": WATCH_INTERVAL, "notify_on_complete": True}
            process_registry.pending_watchers.append(watcher)
        threading.Thread(target=self._follow, name="hermes-tasks-process", daemon=True).start()

    def execute(self, _command: str, **_: Any) -> None:
        """Kill the process. That is the only command that Hermes runs in an entry's environment."""
        self._session.submit("process", {"action": "kill", "session_id": self._entry.id})

    def drop(self) -> None:
        """Remove the entry without a notice, because the process's session or environment is gone."""
        if not self._entry.exited:
            private_api.mark_exit_consumed(self._entry.id)
            private_api.remove_process(self._entry.id)

    def _follow(self) -> None:
        """Apply the session's events to the entry until the process exits or the session is closed."""
        cursor = None
        with suppress(HermesTasksError):
            while True:
                with suppress(BrokerUnavailableError):  # keep following after a long outage
                    for event in self._session.events(cursor):
                        cursor = event.cursor
                        if isinstance(event, ProcessMatched) and event.process_id == self._entry.id:
                            self._on_match(event)
                        elif isinstance(event, ProcessExited) and event.process_id == self._entry.id:
                            private_api.finish_process(self._entry, event.exit_code, event.text)
                            return
                    break  # the session has been closed
        self.drop()

    def _on_match(self, event: ProcessMatched) -> None:
        if self._entry.watch_patterns:
            match = {"command": self._entry.command, "pattern": event.pattern, "output": event.text}
            process_registry.completion_queue.put({"type": "watch_match", **self._chat, **match})
