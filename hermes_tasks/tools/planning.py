"""Computes what `write_file` and `patch` will write. With no side effects, it can run in a child process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hermes_tasks.common.payload import Payload
from hermes_tasks.common.text import cut_middle
from hermes_tasks.masking.masker import Masker, contains_mask
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.offload.inline import checkpoint
from hermes_tasks.tools import contents, file_format, lint
from hermes_tasks.tools.changeset import Changeset
from hermes_tasks.tools.contents import EditPlan, LoadedFiles
from hermes_tasks.tools.patching import v4a
from hermes_tasks.tools.patching.compare import unified_diff
from hermes_tasks.tools.patching.document import Document, PatchError
from hermes_tasks.tools.patching.replace import replace

_MAX_NOTICES = 100


class PatchPaths(NamedTuple):
    """The files that a V4A patch needs."""

    wanted: dict[str, int | None]
    """How many bytes to load of each path."""
    paths: list[str]
    """Each path, repeated as often as the patch names it."""


def bytes_needed_to_write(content: Payload) -> int | None:
    """Return how much of the old file `plan_write` needs in order to write this content."""
    text = content.text()
    return contents.WHOLE_FILE if contains_mask(text) else file_format.sample_bytes(text)


def plan_write(loaded: LoadedFiles, content: Payload, *, mask: Masker) -> tuple[EditPlan, Payload | None]:
    """Plan a `write_file`. Also return the content to syntax-check, if restoring secrets changed it."""
    [old], given = loaded.with_data().values(), content.text()
    text, notices = contents.unmask_content(mask, given, old), list[str]()
    data = contents.encode_text(*file_format.encode_like(old, text, notices))
    unmasked = None if text == given else Payload(contents.encode_text(text, "utf-8")[: lint.MAX_BYTES + 1])
    return contents.build_plan({old.target: data}, notices, {}), unmasked


def plan_replacement(
    loaded: LoadedFiles, given: tuple[Payload, Payload], replace_all: bool, diff_chars: int, *, mask: Masker
) -> EditPlan:
    """Plan a `patch` in replace mode. `given` is the old string and the new string."""
    [(name, file)] = loaded.with_data().items()
    notices: list[str] = []
    with _as_tool_error():
        if file.stamp is None:
            raise PatchError(f"File not found: {file.path}")
        document = Document(contents.decode_file(file, name, notices), checkpoint, mask)
        old, new = (contents.unmask(mask, it.text(), document.lines.text) for it in given)
        done = replace(document, old, new, replace_all=replace_all)
        diff = unified_diff(document, done.edits, name, name, diff_chars)
        data = contents.encode_text(document.apply_edits(done.edits), file.encoding)
        if data == file.data:
            raise PatchError("The edit would change nothing. Read the file, and quote its spacing exactly.")
    value = {"diff": diff, "files_modified": [file.target], "lint": {}, "resolved_path": file.target}
    plan = contents.build_plan({file.target: data}, notices + done.notices, value, [(name, file.target)])
    return _limit_output(plan, diff_chars, mask)


def get_patch_paths(patch: Payload) -> PatchPaths:
    with _as_tool_error():
        file_patches = v4a.parse(patch.text())
    return PatchPaths(
        Changeset.paths_to_load(file_patches),
        [path for it in file_patches for path in (it.path, it.to) if path],
    )


def plan_patch(loaded: LoadedFiles, patch: Payload, diff_chars: int, *, mask: Masker) -> EditPlan:
    """Plan a V4A patch."""
    changeset = Changeset(loaded.with_data(), mask, diff_chars)
    for file_patch in v4a.parse(patch.text()):
        checkpoint()
        with _as_tool_error(f"Nothing was changed. {file_patch.path}: "):
            changeset.add(file_patch)
    return _limit_output(changeset.plan(), diff_chars, mask)


def _limit_output(plan: EditPlan, diff_chars: int, mask: Masker) -> EditPlan:
    """Mask and truncate a plan's diff, and limit its notices."""
    diff = plan.value["diff"]
    notices = plan.notices[:_MAX_NOTICES]
    if len(diff) > diff_chars:
        notices.append("The diff was cut. The whole edit was made.")
    value = {**plan.value, "diff": cut_middle(mask(diff), diff_chars)}
    return plan._replace(value=value, notices=notices)


@contextmanager
def _as_tool_error(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except PatchError as error:
        raise CallFailedError("tool_failed", f"{prefix}{error}") from None
