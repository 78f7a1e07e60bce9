"""The fleet's sessions for one Hermes conversation.

The root session holds the environment and the gateway tools, and makes no call. Each agent, the main one too,
is a child: only a child's programs are held to its own tools, and it can be reopened with more of them
while the environment stays.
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
"""Programs have the web tools too."""


class Conversation:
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
        self.used_at = time.monotonic()
        if self._session is None:
            self._session = self.client.session(self._name, profile=self._profile, gateway_tools=[])
            self._registered_schemas = {}
        return self._session

    def set_agent_tools(self, agent: str, agent_tools: AgentTools | None) -> None:
        """Sets the deferred tools of one agent's programs. The fleet is told of them when it next matters."""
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
    def __init__(self, name: str, parent: "Agent | Conversation") -> None:
        self.name = name
        self.conversation: Conversation = parent.conversation if isinstance(parent, Agent) else parent
        self.is_main = parent is self.conversation
        self._parent = parent
        self._session: Session | None = None
        self._parent_session: Session | None = None

    def session(self, needed: Collection[str]) -> Session:
        """One that has these tools, since Hermes has allowed them."""
        with self.conversation.lock:
            parent_session = self._parent.session(needed)
            if self._session is None or parent_session is not self._parent_session:
                self._session, self._parent_session = self._open(parent_session, FLEET_TOOLS), parent_session
            if not _tools_in_scope(self._session).issuperset(needed):  # a scope cannot widen
                self.close()
                self._session = self._open(parent_session, FLEET_TOOLS)
            return self._session

    def session_for_program(self, tools: frozenset[str], agent_tools: AgentTools) -> Session:
        """One that has these tools and no others. Hermes names an agent's tools only for a program."""
        with self.conversation.lock:
            session = self.session(tools)
            if _tools_in_scope(session) != tools:
                self._open(self._parent.session(()), tools)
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
    """By the broker's record, since an earlier gateway process may have narrowed it."""
    return FLEET_TOOLS.intersection(
        *(it.additional_tools for it in internal.get_selections(session) if it.depth)
    )
