"""The public, blocking client."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from hermes_tasks.client.approvals import OnApproval, parse_choice
from hermes_tasks.client.call import Call
from hermes_tasks.client.call_core import CallCore, OnProposals
from hermes_tasks.client.context import ClientContext
from hermes_tasks.client.gateway_tools import build_gateway_tools
from hermes_tasks.client.proposals import apply_proposal
from hermes_tasks.client.session import Session
from hermes_tasks.client.session_core import SessionCore
from hermes_tasks.client.session_listing import SessionListing
from hermes_tasks.common.text import replace_surrogates, shorten, suggest
from hermes_tasks.model.address import DEFAULT_NAMESPACE, NAME_PATTERN, BrokerAddress
from hermes_tasks.model.approvals import ApprovalRequest, Grant, default_approver
from hermes_tasks.model.errors import ConfigError, ScopeError, UnknownCallError, UnknownProfileError
from hermes_tasks.model.sessions import SessionInfo
from hermes_tasks.model.variables import check_variables
from hermes_tasks.store import approvals, calls, workers
from hermes_tasks.store.labels import encode_labels
from hermes_tasks.store.sessions import SessionRecord
from hermes_tasks.toolsets.scope import Selection, ToolManifest

if TYPE_CHECKING:
    from hermes_tasks.embedded.stack import EmbeddedStack

Path = str | os.PathLike[str]


class Client:
    """A gateway's connection to a fleet of workers.

    A client connects on first use. It can be shared between threads, and used on both sides of a fork. Use it
    as a context manager, or call `close`. Any method that reaches Redis can raise `BrokerUnavailableError`.
    """

    def __init__(self, url: str | None = None, *, namespace: str = DEFAULT_NAMESPACE) -> None:
        """Create a client for a broker that is already running.

        Args:
            url: The broker's URL, such as `redis://:PASSWORD@host:6379/0`. The default is the variable
                `HERMES_TASKS_BROKER_URL`.
            namespace: The prefix of the fleet's Redis keys. It must be the same as the workers'.

        Raises:
            ConfigError: No URL is set, or the URL or the namespace is invalid.
        """
        self._context = ClientContext(BrokerAddress.parse(url, namespace))

    @classmethod
    def embedded(
        cls, config: Path | Mapping[str, Any] | None = None, *, state_dir: Path | None = None
    ) -> Self:
        """Start a private Redis and one worker, and return a client for them.

        Both stop when the client is closed or its process ends, even by `kill -9`. If the variable
        `HERMES_TASKS_STORE` names a store, sessions are saved there, and later stacks find them.

        Args:
            config: The worker's configuration, as the path of a file or as a dict.
            state_dir: A folder in which to keep the workspaces. The default is the variable
                `HERMES_TASKS_STATE_DIR`. If neither is set, the workspaces are deleted at the end.

        Returns:
            A client whose worker is ready.

        Raises:
            ConfigError: The configuration is invalid.
            BrokerUnavailableError: Neither Redis nor Valkey is installed, or the broker did not start.
        """
        from hermes_tasks.embedded.stack import EmbeddedStack

        folder = state_dir or os.environ.get("HERMES_TASKS_STATE_DIR")
        return cls._from_stack(EmbeddedStack(config, folder, store=os.environ.get("HERMES_TASKS_STORE")))

    @classmethod
    def _from_stack(cls, stack: "EmbeddedStack") -> Self:
        """Wait for an embedded stack to start, and return a client that owns it."""
        client = cls(stack.wait_until_ready().address.url)
        client._context.connection.embedded = stack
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
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        create: bool = True,
        gateway_tools: Iterable[Callable[..., Any]] | None = None,
        on_approval: OnApproval | None = None,
        on_proposals: OnProposals | None = None,
    ) -> Session:
        """Open a session, or resume the one that has this profile and id.

        Resuming a session can narrow its scope permanently, but never widens it.

        Args:
            id: Any text that identifies the conversation.
            profile: The profile in the workers' configuration that the session runs in.
            toolsets: The toolsets that the session may use. `None` is all that the profile has, and `[]` is
                none.
            disabled_toolsets: Toolsets that the session may not use, even inside programs.
            additional_tools: Single tools to add to `toolsets`.
            plan_mode: Whether the session may run only read-only tools.
            cwd: An existing folder to work in, as the environment sees it, instead of the session's own
                workspace.
            image: A container image to use instead of the profile's. Resuming with another `cwd` or `image`
                gives the session a new environment, and `None` keeps the current one.
            env: Environment variables for the commands and programs of the session and its children.
                Resuming with another mapping replaces them from the next call on, and `None` keeps them.
            labels: Names and values by which `sessions` finds the session, such as its user. Resuming with
                another mapping replaces them, and `None` keeps them.
            create: Whether to create the session if it does not exist. A closed session exists until it is
                deleted or its retention ends.
            gateway_tools: Functions to offer as deferred tools. They run in this process.
            on_approval: A function to call, in a thread of its own, with each `ApprovalRequest` of the
                session and its children. It returns `once`, `session`, `always` or `deny`, or `None` to leave
                the answer to someone else. An exception denies the request.
            on_proposals: A function to call with the list of a call's proposals. The model sees what it
                returns under `proposals`.

        Returns:
            The open session.

        Raises:
            UnknownProfileError: Workers are running, and none has the profile.
            UnknownSessionError: `create` is false, and there is no such session.
            ScopeError: A toolset or tool does not exist, or the profile does not allow `cwd`, `image` or
                `env`.
            ConfigError: `cwd`, `image`, `env`, a label or a gateway tool is invalid.
        """
        selection = Selection.of(toolsets, disabled_toolsets, additional_tools, plan_mode=plan_mode)
        manifest = self._read_manifest(profile)
        tools = None if gateway_tools is None else build_gateway_tools(gateway_tools)
        selection.check(manifest, bool(tools))
        if tools is not None:
            selection = selection.with_gateway_tools()
        directory = None if cwd is None else os.fspath(cwd)
        for name, value in (("cwd", directory), ("image", image)):
            if value and ("\0" in value or value != replace_surrogates(value)):
                raise ConfigError(f"The {name} '{shorten(value)}' must be UTF-8 text with no NUL in it.")
        try:
            env_json = None if env is None else json.dumps(check_variables(env), ensure_ascii=False)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        for name, given in (("cwd", directory), ("image", image), ("env", env)):
            if given and manifest and name not in manifest.overrides:
                raise ScopeError(f"The profile '{profile}' does not let a session choose its {name}.")
        labels_json = None if labels is None else encode_labels(labels)
        requested = SessionRecord(
            profile, str(id), [selection], cwd=directory, image=image, env=env_json, labels=labels_json
        )
        core = SessionCore(self._context, requested, None, on_approval, on_proposals, tools, create=create)
        return Session(core)

    def sessions(
        self, *, profile: str | None = None, labels: Mapping[str, str] | None = None
    ) -> Iterator[SessionInfo]:
        """Iterate over the top-level sessions, open and closed, starting with the last to be created.

        They are read a page at a time. It is safe to use, create and delete sessions meanwhile: none is
        returned twice, and none that matches throughout is left out.

        Args:
            profile: Return only this profile's sessions. `None` is all profiles.
            labels: Return only the sessions that have all of these labels.

        Returns:
            An iterator of `SessionInfo`.

        Raises:
            ConfigError: `profile` or a label is invalid.
        """
        listing = SessionListing(profile, labels)

        def iterate() -> Iterator[SessionInfo]:
            while listing.has_more:
                yield from listing.read_page(self._context)

        return iterate()

    def get_call(self, id: str) -> Call:
        """Return a call that any process has submitted, until an hour after its end.

        Args:
            id: The call's id.

        Raises:
            UnknownCallError: There is no such call, or it has expired.
        """
        if not calls.exists(self._context.store, id):
            raise UnknownCallError(f"There is no call '{shorten(id)}'. A result is kept for an hour.")
        return Call(CallCore(self._context, id))

    def approvals(self) -> list[ApprovalRequest]:
        """Return the open approval requests of every session, starting with the first to expire."""
        return approvals.open_requests(self._context.store)

    def answer(self, request_id: str, choice: str, *, approver: str | None = None) -> bool:
        """Answer an approval request. Any client can do this, and the first answer wins.

        Args:
            request_id: The `id` of the `ApprovalRequest`.
            choice: `once` allows the call. `session` also allows similar calls in its session, and `always`
                in its whole profile. `deny` refuses the call.
            approver: The name to record in the audit. The default is `user@host` of this process.

        Returns:
            Whether the answer counted, which it does if it was the first and came in time.

        Raises:
            UnknownCallError: There is no such request.
            ValueError: `choice` is not one of the four answers.
        """
        name = shorten(approver or default_approver(), 200)
        was_first = approvals.answer(self._context.store, request_id, parse_choice(choice), name)
        if was_first is None:
            raise UnknownCallError(f"There is no approval request '{shorten(request_id)}'.")
        return was_first

    def grants(self) -> list[Grant]:
        """Return the grants that the answers `session` and `always` have created and that still hold."""
        return approvals.list_grants(self._context.store)

    def withdraw(self, grant_id: str) -> bool:
        """Withdraw a grant, so that the calls that it allowed need approval again.

        Args:
            grant_id: The `id` of the `Grant`.

        Returns:
            Whether there was such a grant.
        """
        return approvals.withdraw_grant(self._context.store, grant_id)

    def apply(self, proposal_id: str) -> Call:
        """Run a proposed call. Applying the same proposal again returns the same call.

        Args:
            proposal_id: The `id` of the `Proposal`.

        Returns:
            The call. Its scope and policy are checked again when it runs.

        Raises:
            UnknownCallError: There is no such proposal. A proposal lasts for a day, while its session is
                open.
        """
        return Call(apply_proposal(self._context, proposal_id).call)

    def close(self) -> None:
        """Close the connections to the broker.

        Sessions stay open and calls keep running, unless the broker is embedded, in which case it stops too.
        """
        self._context.connection.close()

    def _read_manifest(self, profile: str) -> ToolManifest | None:
        """Return the profile's tool manifest, or None if its workers have not published one yet."""
        store = self._context.store
        is_valid_name = re.fullmatch(NAME_PATTERN, profile)
        if is_valid_name and (manifest := workers.read_tool_manifest(store, profile)):
            return manifest
        known = workers.known_profiles(store)
        if is_valid_name and (known is None or profile in known):
            return None  # its workers may be about to start
        raise UnknownProfileError(
            f"No worker has the profile '{shorten(profile)}'. {suggest(profile, known or [])}"
        )
