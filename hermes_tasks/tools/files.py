"""The steps that `write_file` and `patch` share.

Under `edit_lock`, an edit calls `load` to fetch files from the guest, `run_planner` to compute their new
content, and `commit` to have the guest write it. File contents pass through the worker as payloads, so that
large ones stay off its heap.
"""

from binascii import b2a_base64
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from pydantic import Field, InstanceOf

from hermes_tasks.common.payload import Payload
from hermes_tasks.environments.offloading import run_with_masker
from hermes_tasks.model.result import CallFailedError, Message
from hermes_tasks.offload.jobs import MIB, ChildLimits
from hermes_tasks.tools.contents import MAX_EDIT_BYTES, EditPlan, LoadedFile, LoadedFiles
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.tools.patching.v4a import MAX_FILES

T = TypeVar("T")
SMALL_BYTES = 96 * 1024
"""Work on this many bytes may run in the worker itself, if its cost is linear in the size."""
MAX_PATH_CHARS = 512 * 1024
"""The limit for all the resolved paths of one edit together."""
_MAX_WRITTEN_BYTES = 68 * MIB  # as base64, it must fit in one message to the guest
_BASE64_CHUNK_BYTES = 3 * 16 * 1024
_LOCK_POLL_INTERVAL = 0.02


class RawReply(Message):
    """A guest's reply whose JSON is still unparsed, so that a child process can parse it."""

    body: InstanceOf[Payload]


class _LoadReply(RawReply):
    files: list[LoadedFile] = Field(max_length=2 * MAX_FILES)


class CommitReply(Message):
    dirs_created: bool
    had_changed: bool
    """Whether a file had changed since this session last read or wrote it."""


@contextmanager
def edit_lock(context: ToolContext) -> Iterator[None]:
    """Hold the environment's edit lock. Waiting for it ends if the call is cancelled."""
    lock = context.environment().edit_lock
    while not lock.acquire(timeout=_LOCK_POLL_INTERVAL):
        context.cancel_scope.raise_if_cancelled()
    try:
        yield
    finally:
        lock.release()


def load(context: ToolContext, wanted: dict[str, int | None]) -> LoadedFiles:
    """Fetch files from the guest. `wanted` maps each path to a maximum number of bytes, or `WHOLE_FILE`."""
    request = {"paths": list(wanted.items()), "limit": MAX_EDIT_BYTES, "path_rules": context.path_rules}
    loaded = context.request("load", request, _LoadReply)
    if sum(max(len(it.path), len(it.target)) + len(it.data) for it in loaded.files) > MAX_PATH_CHARS:
        raise CallFailedError("limit_exceeded", "The paths are too long for one edit. Split it.")
    return LoadedFiles(dict(zip(wanted, loaded.files, strict=True)), loaded.body)


def run_planner(context: ToolContext, work: "partial[T]", size: int, *, is_small: bool) -> T:
    """Run a function of `planning`, with limits that suit `size` bytes of files and arguments."""
    limits = ChildLimits(
        memory_bytes=(512 if size < 8 * MIB else 1024) * MIB,
        cpu_seconds=30 + size / MIB,
        wall_seconds=300,
        answer_bytes=2 * MIB + 4 * context.profile.tool_output.max_bytes,
        payload_bytes=_MAX_WRITTEN_BYTES,
    )
    return run_with_masker(context, work, "Nothing was changed: this edit", limits, is_small=is_small)


def commit(
    context: ToolContext, plan: EditPlan, unchanged: Iterable[LoadedFile], *, overwrites: bool = False
) -> CommitReply:
    """Have the guest carry out a plan. It fails if a file in `unchanged` has changed since it was loaded.

    `overwrites` means that the session supplied the whole content, and so has seen all that the file now
    holds.
    """
    starts = range(0, plan.contents.size, _BASE64_CHUNK_BYTES)
    chunks = (b2a_base64(plan.contents.read(it, _BASE64_CHUNK_BYTES), newline=False) for it in starts)
    request: dict[str, Any] = {
        "steps": plan.steps,
        "contents": Payload(chunks),
        "stamps": {file.path: file.stamp for file in unchanged},
        "overwrites": overwrites,
    }
    return context.request("commit", request, CommitReply)
