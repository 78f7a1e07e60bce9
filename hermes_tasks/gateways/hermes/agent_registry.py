"""Which agent a Hermes session id stands for, from its first call to its end."""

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
"""Hermes announces no end for some conversations, such as a cron job's."""
Key = tuple[str, str]
"""A Hermes profile and a session id."""
logger = logging.getLogger(__name__)


class AgentRegistry:
    def __init__(self, hermes_profile: Callable[[], str]) -> None:
        self._hermes_profile = hermes_profile
        self._lock = threading.RLock()
        self._clients: dict[tuple[str, str], Client] = {}
        self._agents: dict[Key, Agent] = {}
        self._parents: dict[str, str] = {}
        """Of the sub-agents, by session id."""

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
        with self._lock:
            if not session_id or (agent := self._find_to_end(session_id)) is None:
                return
            self._forget(agent)
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            _close([agent])
        else:  # the loop serves every chat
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
        # Several Hermes profiles can share one of the fleet's.
        name = lineage[0] if hermes_profile in ("default", "custom") else f"{hermes_profile}/{lineage[0]}"
        return Agent(name, Conversation(self._clients[url, namespace], profile, name))

    def _find_to_end(self, session_id: str) -> Agent | None:
        for name in reversed(self._lineage(session_id)):
            # A gateway ends expired sessions from outside their profile.
            in_any_profile = next((it for key, it in self._agents.items() if key[1] == name), None)
            if agent := self._agents.get((self._hermes_profile(), name), in_any_profile):
                return agent
        return None

    def _lineage(self, session_id: str) -> list[str]:
        """Without a sub-agent's parent, which Hermes counts in once that has been compressed."""
        ids = _read_lineage(session_id)
        return ids[max((index for index, it in enumerate(ids) if it in self._parents), default=0) :]

    def _end_idle(self) -> None:
        long_ago = time.monotonic() - IDLE_TIMEOUT
        if idle := [
            self._forget(it) for it in set(self._agents.values()) if it.conversation.used_at < long_ago
        ]:
            threading.Thread(target=_close, args=(idle,), name="hermes-tasks-close", daemon=True).start()

    def _forget(self, agent: Agent) -> Agent:
        self._agents = {key: it for key, it in self._agents.items() if it is not agent}
        return agent


def _close(agents: list[Agent]) -> None:
    try:
        for agent in agents:
            (agent.conversation if agent.is_main else agent).close()
    except HermesTasksError as error:
        logger.warning("A session was not closed, and is left to expire. %s", error)


def _read_lineage(session_id: str) -> list[str]:
    """The ids that a conversation has had, up to this one. Compressing it can give it a new one."""
    from hermes_state import SessionDB  # type: ignore[import-not-found]

    try:
        with closing(SessionDB(get_hermes_home() / "state.db", read_only=True)) as database:
            ids = list(database.get_compression_lineage(session_id))
    except sqlite3.Error:  # an agent need not keep a database
        ids = []
    return ids[: ids.index(session_id) + 1] if session_id in ids else [session_id]
