"""A gateway's way in."""

import os
import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from hermes_tasks.client.approvals import OnApproval, default_approver, parse_choice
from hermes_tasks.client.call import Call, OnProposals
from hermes_tasks.client.context import ClientContext
from hermes_tasks.client.gateway_tools import build_gateway_tools
from hermes_tasks.client.session import Session
from hermes_tasks.client.submission import Submitter
from hermes_tasks.common.text import replace_surrogates, shorten, suggest
from hermes_tasks.model.address import DEFAULT_NAMESPACE, NAME_PATTERN, BrokerAddress
from hermes_tasks.model.approvals import ApprovalRequest, Grant
from hermes_tasks.model.errors import ConfigError, ScopeError, UnknownCallError, UnknownProfileError
from hermes_tasks.store import approvals, calls, workers
from hermes_tasks.store.sessions import SessionRecord
from hermes_tasks.toolsets.scope import Selection, ToolManifest

if TYPE_CHECKING:
    from hermes_tasks.embedded.stack import EmbeddedStack

Path = str | os.PathLike[str]


class Client:
    """Safe to share between threads. It connects on first use."""

    def __init__(self, url: str | None = None, *, namespace: str = DEFAULT_NAMESPACE) -> None:
        """Without `url` it reads `HERMES_TASKS_BROKER_URL`."""
        self._context = ClientContext(BrokerAddress.parse(url, namespace))

    @classmethod
    def embedded(
        cls, config: Path | Mapping[str, Any] | None = None, *, state_dir: Path | None = None
    ) -> Self:
        """A client with a broker and a worker of its own, which end when it is closed or its process ends.

        Workspaces are deleted with them, unless `state_dir` or `HERMES_TASKS_STATE_DIR` names a folder.
        """
        from hermes_tasks.embedded.stack import EmbeddedStack

        return cls._owning(EmbeddedStack(config, state_dir or os.environ.get("HERMES_TASKS_STATE_DIR")))

    @classmethod
    def _owning(cls, stack: "EmbeddedStack") -> Self:
        client = cls(stack.wait_until_ready().address.url)
        client._context.embedded = stack
        return client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def session(
        self,
        id: str,
        *,
        profile: str = "default",
        toolsets: Iterable[str] | None = None,
        disabled_toolsets: Iterable[str] | None = None,
        additional_tools: Iterable[str] | None = None,
        plan_mode: bool = False,
        cwd: Path | None = None,
        image: str | None = None,
        gateway_tools: Iterable[Callable[..., Any]] | None = None,
        on_approval: OnApproval | None = None,
        on_proposals: OnProposals | None = None,
    ) -> Session:
        """Opens a session, or resumes it. Its scope can then be narrowed, and never widened."""
        selection = Selection.of(toolsets, disabled_toolsets, additional_tools, plan_mode=plan_mode)
        offer = self._offer_of(profile)
        tools = None if gateway_tools is None else build_gateway_tools(gateway_tools)
        selection.check(offer, bool(tools))
        selection = selection if tools is None else selection.with_gateway_tools()
        directory = None if cwd is None else os.fspath(cwd)
        for name, value in (("cwd", directory), ("image", image)):
            if value and ("\0" in value or value != replace_surrogates(value)):
                raise ConfigError(f"The {name} '{shorten(value)}' must be UTF-8 text with no NUL in it.")
            if value and offer and name not in offer.overrides:
                raise ScopeError(f"The profile '{profile}' does not let a session choose its {name}.")
        asked = SessionRecord(profile, str(id), [selection], cwd=directory, image=image)
        return Session(self._context, asked, None, on_approval, on_proposals, tools)

    def get_call(self, id: str) -> Call:
        """Any process's call, until an hour after its end."""
        if not calls.exists(self._context.store, id):
            raise UnknownCallError(f"There is no call '{shorten(id)}'. A result is kept for an hour.")
        return Call(self._context, id)

    def approvals(self) -> list[ApprovalRequest]:
        """Every session's open requests, first those that expire first."""
        return approvals.open_requests(self._context.store)

    def answer(self, request_id: str, choice: str, *, approver: str | None = None) -> bool:
        """Says whether it was in time and the first. `approver` is the name that the audit gives."""
        name = shorten(approver or default_approver(), 200)
        was_first = approvals.answer(self._context.store, request_id, parse_choice(choice), name)
        if was_first is None:
            raise UnknownCallError(f"There is no approval request '{shorten(request_id)}'.")
        return was_first

    def grants(self) -> list[Grant]:
        """What answers of `session` and `always` still allow."""
        return approvals.list_grants(self._context.store)

    def withdraw(self, grant_id: str) -> bool:
        """Says whether there was such a grant."""
        return approvals.withdraw_grant(self._context.store, grant_id)

    def apply(self, proposal_id: str) -> Call:
        """Runs a proposed call. Applying it again gives the same call."""
        store = self._context.store
        self._context.start_dispatchers()
        application = calls.call_for_proposal(store, proposal_id, str(uuid.uuid4()))
        if isinstance(application, str):
            return self.get_call(application)
        submission = Submitter(store, application, "").send() if application else None
        if submission is None or submission.outcome == "no_session":
            raise UnknownCallError(
                f"There is no proposal '{shorten(proposal_id)}'. One lasts a day, while its session is open."
            )
        return Call(self._context, submission.id, submission.refusal)

    def close(self) -> None:
        """Sessions and calls go on, unless the broker is embedded."""
        self._context.close()

    def _offer_of(self, profile: str) -> ToolManifest | None:
        store = self._context.store
        is_name = re.fullmatch(NAME_PATTERN, profile)
        if is_name and (offer := workers.read_tool_manifest(store, profile)):
            return offer
        known = workers.known_profiles(store)
        if is_name and (known is None or profile in known):
            return None  # its workers may be about to start
        raise UnknownProfileError(
            f"No worker has the profile '{shorten(profile)}'. {suggest(profile, known or [])}"
        )
