"""A gateway's way in."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

from hermes_tasks.client.call import Call
from hermes_tasks.client.connection import Connection
from hermes_tasks.client.session import Session
from hermes_tasks.model.address import DEFAULT_NAMESPACE, NAME_PATTERN, BrokerAddress
from hermes_tasks.model.errors import ConfigError, UnknownCallError, UnknownProfileError
from hermes_tasks.model.scope import Grant, check_grant
from hermes_tasks.model.text import shorten, suggest, well_formed
from hermes_tasks.model.toolsets import TOOLSETS
from hermes_tasks.store import calls, workers

Path = str | os.PathLike[str]


class Client:
    """Safe to share between threads. It connects on first use."""

    def __init__(self, url: str | None = None, *, namespace: str = DEFAULT_NAMESPACE) -> None:
        """Without `url` it reads `HERMES_TASKS_BROKER_URL`."""
        self._connection = Connection(BrokerAddress.parse(url, namespace))

    @classmethod
    def embedded(
        cls, config: Path | Mapping[str, Any] | None = None, *, state_dir: Path | None = None
    ) -> Self:
        """A client with a broker and a worker of its own, which end when it is closed or its process ends.

        Workspaces are deleted with them, unless `state_dir` or `HERMES_TASKS_STATE_DIR` names a folder.
        """
        from hermes_tasks.broker.embedded import EmbeddedStack
        from hermes_tasks.config.loading import load_config

        stack = EmbeddedStack(load_config(config), state_dir or os.environ.get("HERMES_TASKS_STATE_DIR"))
        client = cls(stack.address.url)
        client._connection.embedded = stack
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
        cwd: Path | None = None,
    ) -> Session:
        """Opens a session, or resumes it. Its scope can then be narrowed, and never widened."""
        grant = Grant(
            toolsets=None if toolsets is None else _names(toolsets),
            disabled_toolsets=_names(disabled_toolsets or ()),
            additional_tools=_names(additional_tools or ()),
        )
        directory = None if cwd is None else os.fspath(cwd)
        if directory and ("\0" in directory or directory != well_formed(directory)):
            raise ConfigError(f"The cwd '{shorten(directory)}' must be UTF-8 text with no NUL in it.")
        check_grant(grant, self._toolsets_of(profile))
        return Session(self._connection, str(id), profile, grant, directory)

    def get_call(self, id: str) -> Call:
        """Any process's call, until an hour after its end."""
        if not calls.exists(self._connection.store, id):
            raise UnknownCallError(f"There is no call '{shorten(id)}'. A result is kept for an hour.")
        return Call(self._connection, id)

    def close(self) -> None:
        """Sessions and calls go on, unless the broker is embedded."""
        self._connection.close()

    def _toolsets_of(self, profile: str) -> dict[str, list[str]]:
        store = self._connection.store
        is_name = re.fullmatch(NAME_PATTERN, profile)
        if is_name and (offer := workers.offer(store, profile)):
            return offer.toolsets
        known = workers.known_profiles(store)
        if is_name and (known is None or profile in known):
            return TOOLSETS  # its workers may be about to start
        raise UnknownProfileError(
            f"No worker has the profile '{shorten(profile)}'. {suggest(profile, known or [])}"
        )


def _names(given: Iterable[str]) -> list[str]:
    return sorted({given} if isinstance(given, str) else set(given))
