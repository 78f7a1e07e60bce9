"""Tracks which `Agent` each Hermes session id belongs to, from its first call to its end."""

import asyncio
import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from hermes_constants import get_hermes_home

from hermes_tasks import Client
from hermes_tasks.gateways.hermes.agents import Agent, Conversation
from hermes_tasks.gateways.hermes.destination import get_destination
from hermes_tasks.model.errors import HermesTasksError

IDLE_TIMEOUT = 86400
"""Idle conversations are closed after this long, since Hermes reports no end for some, such as cron's."""
Key = tuple[str, str]
"""A Hermes profile and a session id."""
logger = logging.getLogger(__name__)


class AgentRegistry:
    """Creates an `Agent` at a Hermes session's first call, and closes it when Hermes ends the session.

    When Hermes compresses a conversation's history, it may give the conversation a new session id. The list
    of those ids is the conversation's lineage, and all of them map to the same agent.
    """

    def __init__(self, hermes_profile: Callable[[], str]) -> None:
        self._hermes_profile = hermes_profile
        self._lock = threading.RLock()
        self._clients: dict[tuple[str, str], Client] = {}
        self._agents: dict[Key, Agent] = {}
        self._parents: dict[str, str] = {}
        """The session id of each sub-agent's parent, by the sub-agent's session id."""

    def agent(self, session_id: str) -> Agent:
        key = self._hermes_profile(), session_id
        with self._lock:
            if key not in self._agents:
                self._agents[key] = self._find_or_create(*key)
            return self._agents[key]

    def on_subagent_start(self, parent_session_id: str, child_session_id: str, **_: Any) -> None:
        if parent_session_id and child_session_id and parent_session_id != child_session_id:
            self._parents[child_session_id] = parent_session_id

    def on_subagent_stop(self, child_session_id: str, **_: Any) -> None:
        self.end(child_session_id)
        self._parents.pop(child_session_id, None)

    def end(self, session_id: str | None, **_: Any) -> None:
        """Close the agent of a Hermes session that has ended."""
        with self._lock:
            if not session_id or (agent := self._find_to_end(session_id)) is None:
                return
            self._forget(agent)
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            _close([agent])
        else:  # do not block the event loop, which serves every chat
            threading.Thread(target=_close, args=([agent],), name="hermes-tasks-close").start()

    def end_all(self) -> None:
        with self._lock:
            agents = [self._forget(it) for it in set(self._agents.values()) if it.is_main]
        _close(agents)

    def _find_or_create(self, hermes_profile: str, session_id: str) -> Agent:
        lineage = self._lineage(session_id)
        for name in lineage:
            if known := self._agents.get((hermes_profile, name)):
                return known
        if parent := self._parents.get(lineage[0]):
            return Agent(lineage[0], self.agent(parent))
        self._end_idle()
        url, namespace, profile = get_destination(hermes_profile)
        if (url, namespace) not in self._clients:
            self._clients[url, namespace] = Client(url, namespace=namespace)
        # Several Hermes profiles can share one fleet profile, so the name includes the Hermes profile.
        name = lineage[0] if hermes_profile in ("default", "custom") else f"{hermes_profile}/{lineage[0]}"
        return Agent(name, Conversation(self._clients[url, namespace], profile, name))

    def _find_to_end(self, session_id: str) -> Agent | None:
        for name in reversed(self._lineage(session_id)):
            # Hermes ends expired sessions outside their profile's context, so fall back to any profile.
            in_any_profile = next((it for key, it in self._agents.items() if key[1] == name), None)
            if agent := self._agents.get((self._hermes_profile(), name), in_any_profile):
                return agent
        return None

    def _lineage(self, session_id: str) -> list[str]:
        """Return the session's lineage, without the ids of a sub-agent's parent.

        Hermes includes those in a sub-agent's lineage once the parent has been compressed.
        """
        ids = _read_lineage(session_id)
        start = max((index for index, it in enumerate(ids) if it in self._parents), default=0)
        return ids[start:]

    def _end_idle(self) -> None:
        cutoff = time.monotonic() - IDLE_TIMEOUT
        idle = [self._forget(it) for it in set(self._agents.values()) if it.conversation.used_at < cutoff]
        if idle:
            threading.Thread(target=_close, args=(idle,), name="hermes-tasks-close", daemon=True).start()

    def _forget(self, agent: Agent) -> Agent:
        self._agents = {key: it for key, it in self._agents.items() if it is not agent}
        return agent


def _close(agents: list[Agent]) -> None:
    try:
        for agent in agents:
            if agent.is_main:
                agent.conversation.close()
            else:
                agent.close()
    except HermesTasksError as error:
        logger.warning("A session was not closed, and is left to expire. %s", error)


def _read_lineage(session_id: str) -> list[str]:
    """Read from Hermes' database the ids that a conversation has had, oldest first and up to this one."""
    from hermes_state import SessionDB  # type: ignore[import-not-found]

    try:
        with closing(SessionDB(get_hermes_home() / "state.db", read_only=True)) as database:
            ids = list(database.get_compression_lineage(session_id))
    except sqlite3.Error:  # an agent can run without a database
        ids = []
    return ids[: ids.index(session_id) + 1] if session_id in ids else [session_id]
