"""Works out what `write_file` and `patch` will write. It has no effects, so it can run in a child."""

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
from hermes_tasks.tools.contents import Loaded, Plan
from hermes_tasks.tools.patching import v4a
from hermes_tasks.tools.patching.compare import unified_diff
from hermes_tasks.tools.patching.document import Document, PatchError
from hermes_tasks.tools.patching.replace import replace

_MOST_NOTICES = 100


class Needs(NamedTuple):
    """What a V4A patch needs loaded."""

    wanted: dict[str, int | None]
    paths: list[str]
    """Each path as often as the patch names it."""


def bytes_needed_to_write(content: Payload) -> int | None:
    text = content.text()
    return contents.WHOLE if contains_mask(text) else file_format.sample_bytes(text)


def write(loaded: Loaded, content: Payload, *, mask: Masker) -> tuple[Plan, Payload | None]:
    """Also returns the content to check, if putting its secrets back has changed it."""
    [old], given = loaded.opened().values(), content.text()
    text, notices = contents.unmasked(mask, given, old), list[str]()
    data = contents.as_bytes(*file_format.encode_like(old, text, notices))
    unmasked = None if text == given else Payload(contents.as_bytes(text, "utf-8")[: lint.MAX_BYTES + 1])
    return contents.plan({old.target: data}, notices, {}), unmasked


def replacement(
    loaded: Loaded, given: tuple[Payload, Payload], everywhere: bool, diff_chars: int, *, mask: Masker
) -> Plan:
    [(name, file)] = loaded.opened().items()
    notices: list[str] = []
    with _as_failure():
        if file.stamp is None:
            raise PatchError(f"File not found: {file.path}")
        document = Document(contents.as_text(file, name, notices), checkpoint, mask)
        old, new = (contents.unmask(mask, it.text(), document.lines.text) for it in given)
        done = replace(document, old, new, everywhere=everywhere)
        diff = unified_diff(document, done.edits, name, name, diff_chars)
        data = contents.as_bytes(document.edited(done.edits), file.encoding)
        if data == file.data:
            raise PatchError("The edit would change nothing. Read the file, and quote its spacing exactly.")
    value = {"diff": diff, "files_modified": [file.target], "lint": {}, "resolved_path": file.target}
    plan = contents.plan({file.target: data}, notices + done.notices, value, [(name, file.target)])
    return _fit_to_show(plan, diff_chars, mask)


def needs_of_patch(patch: Payload) -> Needs:
    with _as_failure():
        operations = v4a.parse(patch.text())
    return Needs(
        Changeset.needs(operations), [path for it in operations for path in (it.path, it.to) if path]
    )


def changes(loaded: Loaded, patch: Payload, diff_chars: int, *, mask: Masker) -> Plan:
    changeset = Changeset(loaded.opened(), mask, diff_chars)
    for operation in v4a.parse(patch.text()):
        checkpoint()
        with _as_failure(f"Nothing was changed. {operation.path}: "):
            changeset.add(operation)
    return _fit_to_show(changeset.plan(), diff_chars, mask)


def _fit_to_show(plan: Plan, diff_chars: int, mask: Masker) -> Plan:
    diff = plan.value["diff"]
    cut = ["The diff was cut. The whole edit was made."] * (len(diff) > diff_chars)
    value = {**plan.value, "diff": cut_middle(mask(diff), diff_chars)}
    return plan._replace(value=value, notices=plan.notices[:_MOST_NOTICES] + cut)


@contextmanager
def _as_failure(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except PatchError as error:
        raise CallFailedError("tool_failed", f"{prefix}{error}") from None
