"""Reads a listing of sessions from Redis, a page at a time."""

import re
from collections.abc import Mapping

from hermes_tasks.client.context import ClientContext
from hermes_tasks.common.text import shorten
from hermes_tasks.model.address import NAME_PATTERN
from hermes_tasks.model.errors import ConfigError
from hermes_tasks.model.sessions import SessionInfo
from hermes_tasks.store import summaries
from hermes_tasks.store.labels import encode_labels


class SessionListing:
    """The filter and the position of one listing. Creating it checks the filter, and reads nothing."""

    def __init__(self, profile: str | None, labels: Mapping[str, str] | None) -> None:
        if profile is not None and not (isinstance(profile, str) and re.fullmatch(NAME_PATTERN, profile)):
            raise ConfigError(f"{shorten(repr(profile))} cannot be the name of a profile.")
        self.has_more = True
        self._profile = profile
        self._labels_json = encode_labels({} if labels is None else labels)
        self._cursor: str | None = None

    def read_page(self, context: ClientContext) -> list[SessionInfo]:
        """Return the next sessions. There may be none even though `has_more` stays true."""
        page = summaries.list_sessions(context.store, self._profile, self._labels_json, self._cursor)
        self._cursor, self.has_more = page.cursor, page.cursor is not None
        return page.sessions
