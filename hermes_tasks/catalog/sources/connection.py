"""What the supervision knows of one life of a process, or of one connection."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.model.listing import Listing


class Caller(Protocol):
    """The part of a call that a source needs."""

    @property
    def id(self) -> str: ...

    @property
    def profile_name(self) -> str: ...

    @property
    def session_name(self) -> str: ...

    @property
    def cancel_scope(self) -> CancelScope: ...

    def progress(self, message: str) -> None: ...


class Reports(NamedTuple):
    """What a link tells its source, from any thread."""

    listed: Callable[[list[Listing], Mapping[str, str]], object]
    """With those that it had to refuse, and why."""
    failed: Callable[[str], object]
    unauthorized: Callable[[str], object]
    """Like `failed`, for a server that is up but turns away the worker's credentials, or the lack of them."""
    replace: Callable[[], object]
    """New calls are to go to a new link, and this one is closed once its own have ended."""


class SourceConnection(Protocol):
    def call(self, name: str, context: Any, arguments: Payload, limit: CancelScope) -> Any:
        """The arguments are JSON. A large answer is returned `Unparsed`.

        Raises `InterruptedError` if `limit` ends first, and `ConnectionError` if the link does.
        """

    def close(self, *, at_once: bool) -> None:
        """Without waiting."""


class Maker(Protocol):
    @property
    def is_process(self) -> bool: ...

    def revision(self) -> str:
        """Changes when a new link would lead to other code. Raises `OSError` if there is none."""

    def open(self, label: str, reports: Reports) -> SourceConnection:
        """Without waiting."""
