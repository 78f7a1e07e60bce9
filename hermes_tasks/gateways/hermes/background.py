"""Gives each background process an entry in Hermes' registry, from which its notices and `/stop` work."""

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
"""How often a gateway looks at an entry."""
_CHAT_FIELDS = ("platform", "chat_id", "thread_id", "user_id", "user_name", "message_id")
_NO_NOTICES = "No notice can reach this session after its turn. Use the process tool to poll or wait."


def register_process(
    session: Session, arguments: dict[str, Any], result: Result, caller: dict[str, str]
) -> Result:
    """Its exit was asked for whatever `arguments` say. Gives the result as they would have had it."""
    value, can_notify = dict(result.value), async_delivery_supported()
    wants_exit = bool(arguments.get("notify_on_complete"))
    if not wants_exit:
        del value["notify_on_complete"]
    if not can_notify and (value.pop("watch_patterns", None) or wants_exit):
        value |= {"notify_on_complete": False, "notify_unsupported": _NO_NOTICES}
    if process_registry.get(value["session_id"]) is None:  # the call may be a repeat
        ProcessMirror(session, str(arguments["command"]), value, caller).start()
    return result.model_copy(update={"value": value})


def mark_exit_seen(arguments: dict[str, Any], result: Result) -> None:
    """Hermes sends no notice of an exit that the model has seen through `process`."""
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
    def __init__(
        self, session: Session, command: str, started: dict[str, Any], caller: dict[str, str]
    ) -> None:
        self._session = session
        self._chat = {name: get_session_env(f"HERMES_SESSION_{name.upper()}", "") for name in _CHAT_FIELDS}
        # Closing an agent kills the entries under its session's id. That ends a one-shot run's, while
        # a chat's agent is also closed whenever it leaves the cache.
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
        """Hermes runs only one command in an entry's environment: the one that kills it."""
        self._session.submit("process", {"action": "kill", "session_id": self._entry.id})

    def drop(self) -> None:
        """It has gone with its session or its environment, and there is nothing to tell."""
        if not self._entry.exited:
            private_api.mark_exit_consumed(self._entry.id)
            private_api.remove_process(self._entry.id)

    def _follow(self) -> None:
        cursor = None
        with suppress(HermesTasksError):
            while True:
                with suppress(BrokerUnavailableError):  # raised only after a long wait
                    for event in self._session.events(cursor):
                        cursor = event.cursor
                        if isinstance(event, ProcessMatched) and event.process_id == self._entry.id:
                            self._on_match(event)
                        elif isinstance(event, ProcessExited) and event.process_id == self._entry.id:
                            private_api.finish_process(self._entry, event.exit_code, event.text)
                            return
                    break
        self.drop()

    def _on_match(self, event: ProcessMatched) -> None:
        if self._entry.watch_patterns:
            match = {"command": self._entry.command, "pattern": event.pattern, "output": event.text}
            process_registry.completion_queue.put({"type": "watch_match", **self._chat, **match})
