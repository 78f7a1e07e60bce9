"""Converts a page in a child process, because a parser cannot be interrupted or given a memory limit."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import INLINE_BYTES, Payload
from hermes_tasks.common.text import shorten
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload.jobs import MIB, ChildLimits, run_in_child
from hermes_tasks.tools.web import converter
from hermes_tasks.tools.web.converter import Page

logger = logging.getLogger(__name__)


async def convert(
    body: Payload, charset: str | None, url: str, cancel_scope: CancelScope, *, is_html: bool
) -> Page:
    if not is_html and charset in (None, "utf-8") and body.size <= INLINE_BYTES:
        with suppress(UnicodeDecodeError):
            return Page(Payload(), Payload(body.read().decode("utf-8-sig").encode()), was_html=False)
    work = partial(converter.convert, body, charset, url, is_html)
    limits = ChildLimits(memory_bytes=1024 * MIB) if body.size > MIB else ChildLimits()
    with cancel_scope.child() as conversion_scope:
        try:
            return await asyncio.to_thread(
                run_in_child,
                work,
                conversion_scope,
                "Converting the page",
                limits,
                imports=converter.LIBRARIES,
            )
        except RuntimeError as error:
            logger.warning(
                "Converting a page failed: %s", shorten(str(error).strip().rpartition("\n")[2], 200)
            )
            raise CallFailedError("tool_failed", "The page could not be converted to text.") from None
        finally:
            # Cancelling this task does not stop the thread, so stop the child explicitly.
            conversion_scope.cancel("requested")
