"""A session's live environment, as the tools use it."""

import threading
from collections.abc import Callable
from typing import Any

from hermes_tasks.environments.link import Channel, Frame, Link, LinkLostError
from hermes_tasks.environments.replies import Envelope, GarbageError, Refusal, ReplyT, read_as
from hermes_tasks.model.cancellation import Cancellation
from hermes_tasks.model.endings import ending
from hermes_tasks.model.result import CallFailedError

Listener = Callable[[Frame, Channel], None]
_LAST_KINDS = ("done", "failed", "stopped")


class Environment:
    def __init__(self, link: Link, fence: int, destroy: Callable[[], None]) -> None:
        self.link = link
        self.fence = fence
        self.editing = threading.Lock()
        """Held from loading a file to writing it, so that concurrent edits do not refuse each other."""
        self._destroy = destroy

    def request(
        self,
        operation: str,
        arguments: dict[str, Any],
        reply: type[ReplyT],
        cancellation: Cancellation,
        notices: list[str],
        listener: Listener | None = None,
    ) -> ReplyT:
        cancellation.check()
        try:
            with self.link.channel() as channel:
                channel.send({"op": operation, "arguments": arguments})
                for message in channel.messages(cancellation):
                    if message.get("kind") in _LAST_KINDS:
                        break
                    if listener is not None:
                        listener(message, channel)
            return _conclude(message, reply, cancellation, notices)
        except GarbageError:
            self.link.close("sent garbage")
        except LinkLostError:
            pass
        if self.link.fault:
            self._destroy()
        raise CallFailedError(
            "environment_lost",
            f"The environment {self.link.fault or 'ended'} during the call. "
            "Check what the call did before you run it again.",
        )


def _conclude(message: Frame, reply: type[ReplyT], cancellation: Cancellation, notices: list[str]) -> ReplyT:
    envelope = read_as(Envelope, message)
    notices += envelope.notices
    if envelope.kind == "stopped":
        raise ending(cancellation.reason or "requested")
    if envelope.kind == "failed":
        refusal = read_as(Refusal, message)
        raise CallFailedError(refusal.code, refusal.message, value=refusal.facts)
    return read_as(reply, message)
