"""Maps one Hermes conversation and its agents to sessions on the fleet.

The conversation has a root session, which holds the environment and the gateway tools, and makes no calls.
Every agent, including the main one, is a child session, for two reasons. Only a child's programs are
restricted to the session's own tools. And a child can be closed and reopened with more tools without losing
the environment.
"""

import threading
import time
from collections.abc import Collection, Mapping

from hermes_tasks import Client, Session
from hermes_tasks.client import internal
from hermes_tasks.gateways.hermes import ROUTED_TOOLS
from hermes_tasks.gateways.hermes.relay import AgentTools, ToolRelay
from hermes_tasks.toolsets.names import BASIC_TOOLSETS

FLEET_TOOLS = frozenset((*ROUTED_TOOLS, *BASIC_TOOLSETS["web"]))
"""The tools that an agent's session can have. The web tools are not routed, but programs can call them."""


class Conversation:
    """One Hermes conversation. It owns the root session and the relay for Hermes' own tools."""

    def __init__(self, client: Client, profile: str, name: str) -> None:
        self.client = client
        self.lock = threading.RLock()
        self.used_at = time.monotonic()
        self._profile = profile
        self._name = name
        self._relay = ToolRelay()
        self._session: Session | None = None
        self._registered_schemas: Mapping[str, object] = {}

    def session(self, needed: Collection[str] = ()) -> Session:
        """Return the root session, and open it if necessary. It has every tool, so `needed` is ignored."""
        self.used_at = time.monotonic()
        if self._session is None:
            self._session = self.client.session(self._name, profile=self._profile, gateway_tools=[])
            self._registered_schemas = {}
        return self._session

    def set_agent_tools(self, agent: str, agent_tools: AgentTools | None) -> None:
        """Set the deferred tools that one agent's programs can call, or with None remove them.

        A removal takes effect in the relay at once, but is published to the fleet only with the next update.
        """
        self._relay.set_agent_tools(agent, agent_tools)
        if agent_tools is not None and (schemas := self._relay.schemas()) != self._registered_schemas:
            self.client.session(self._name, profile=self._profile, gateway_tools=self._relay.tools())
            self._registered_schemas = schemas

    def close(self) -> None:
        with self.lock:
            session, self._session = self._session, None
            if session is not None:
                session.close()


class Agent:
    """The main agent or a sub-agent of a conversation, with its child session."""

    def __init__(self, name: str, parent: "Agent | Conversation") -> None:
        self.name = name
        self.conversation: Conversation = parent.conversation if isinstance(parent, Agent) else parent
        self.is_main = parent is self.conversation
        self._parent = parent
        self._session: Session | None = None
        self._parent_session: Session | None = None

    def session(self, needed: Collection[str]) -> Session:
        """Return the agent's session with at least the `needed` tools, which Hermes has already allowed."""
        with self.conversation.lock:
            parent_session = self._parent.session(needed)
            if self._session is None or parent_session is not self._parent_session:
                self._session, self._parent_session = self._open(parent_session, FLEET_TOOLS), parent_session
            # A scope cannot be widened, so the session has to be closed and opened again.
            if not _tools_in_scope(self._session).issuperset(needed):
                self.close()
                self._session = self._open(parent_session, FLEET_TOOLS)
            return self._session

    def session_for_program(self, tools: frozenset[str], agent_tools: AgentTools) -> Session:
        """Return the agent's session, narrowed to exactly `tools`, for a call of `execute_code`.

        That is the only call for which Hermes says which tools the agent has.
        """
        with self.conversation.lock:
            session = self.session(tools)
            if _tools_in_scope(session) != tools:
                self._open(self._parent.session(()), tools)  # resuming with fewer tools narrows the scope
                internal.refresh_session(session)
            self.conversation.set_agent_tools(self.name, agent_tools)
            return session

    def close(self) -> None:
        with self.conversation.lock:
            self.conversation.set_agent_tools(self.name, None)
            if self._session is not None:
                self._session.close()
            self._session = None

    def _open(self, parent_session: Session, tools: frozenset[str]) -> Session:
        return parent_session.delegate(self.name, toolsets=["gateway"], additional_tools=sorted(tools))


def _tools_in_scope(session: Session) -> frozenset[str]:
    """Return the tools that Redis records for the session. An earlier process may have narrowed them."""
    return FLEET_TOOLS.intersection(
        *(it.additional_tools for it in internal.get_selections(session) if it.depth)
    )
