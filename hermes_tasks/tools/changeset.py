"""Applies a V4A patch to files in memory, so that a failure leaves the real files untouched."""

from dataclasses import dataclass, replace

from hermes_tasks.masking.masker import Masker, contains_mask
from hermes_tasks.offload.inline import checkpoint
from hermes_tasks.tools import file_format
from hermes_tasks.tools.contents import (
    WHOLE_FILE,
    EditPlan,
    LoadedFile,
    Step,
    build_plan,
    decode_file,
    encode_text,
    unmask,
    unmask_content,
)
from hermes_tasks.tools.patching.compare import unified_diff
from hermes_tasks.tools.patching.document import Document, Edit, PatchError
from hermes_tasks.tools.patching.hunks import apply_hunks
from hermes_tasks.tools.patching.v4a import FilePatch, Hunk


@dataclass
class _Content:
    """A file's content. All the paths that lead to the same file share one of these."""

    location: str
    """The real path at which the content will be written."""
    original: LoadedFile | None
    text: str | None = None
    """The new text, or None while the content is unchanged."""
    encoding: str | None = None

    @property
    def data(self) -> bytes:
        return encode_text(self.text or "", self.encoding)


class Changeset:
    """The state of a set of files as a patch's parts are added one by one.

    `plan` then returns the steps that the guest must carry out.
    """

    def __init__(self, loaded: dict[str, LoadedFile], mask: Masker, diff_chars: int) -> None:
        self.notices: list[str] = []
        self._mask = mask
        self._paths = {name: file.path for name, file in loaded.items()}
        by_size = sorted(loaded.values(), key=lambda file: len(file.data))
        contents = {file.target: _Content(file.target, file, encoding=file.encoding) for file in by_size}
        self._existing = {file.path: contents[file.target] for file in by_size if file.stamp is not None}
        self._existed = set(self._existing)
        self._deleted: dict[str, tuple[_Content, Step]] = {}
        self._renames: list[Step] = []
        self._touched: dict[str, None] = {}
        self._diffs: list[str] = []
        self._diff_chars = diff_chars

    @staticmethod
    def paths_to_load(file_patches: list[FilePatch]) -> dict[str, int | None]:
        """Return how many bytes to load of each path.

        Only a file that gets hunks is needed in full, under the name that it has before any move.
        """
        wanted: dict[str, int | None] = {}
        origins: dict[str, str] = {}
        for file_patch in file_patches:
            origin = origins.pop(file_patch.path, file_patch.path)
            wanted.setdefault(file_patch.path, 0)
            if file_patch.action == "update" and file_patch.hunks:
                wanted[origin] = WHOLE_FILE
            if file_patch.action == "add" and wanted[file_patch.path] == 0:
                # The patch may delete a file and add it again, which keeps the old file's format.
                wanted[file_patch.path] = file_format.SAMPLE_BYTES
            if file_patch.action == "add" and any(
                contains_mask("\n".join(it.rows)) for it in file_patch.hunks
            ):
                wanted[file_patch.path] = WHOLE_FILE
            if file_patch.action == "update":
                wanted.setdefault(file_patch.to or file_patch.path, 0)
                origins[file_patch.to or file_patch.path] = origin
        return wanted

    def add(self, file_patch: FilePatch) -> None:
        """Apply one file's part of a patch, or raise `PatchError`."""
        path = self._paths[file_patch.path]
        self._touched[path] = None
        if file_patch.action == "add":
            self._create(path, file_patch)
        elif path not in self._existing:
            raise PatchError("there is no such file.")
        elif file_patch.action == "delete":
            self._delete(path)
            self._add_diff(Document(""), [], file_patch.path, None)
        else:
            self._update(self._existing[path], file_patch)
            if file_patch.to is not None and self._paths[file_patch.to] != path:
                self._move(path, file_patch.to)

    def plan(self) -> EditPlan:
        """Return the plan. Moves and deletions go first, so each file is written once, at its final path."""
        changed = {it.location: it for it in self._existing.values() if it.text is not None}
        written = {path: it for path, it in self._existing.items() if path in self._touched}
        value: dict[str, object] = {
            "diff": "".join(self._diffs),
            "files_modified": list(self._touched),
            "files_created": [path for path in written if path not in self._existed],
            "files_deleted": [path for path in self._touched if path in self._existed - written.keys()],
            "lint": {},
            "resolved_path": next(iter(self._touched)) if len(self._touched) == 1 else None,
        }
        return build_plan(
            {path: content.data for path, content in changed.items()},
            self.notices,
            {key: item for key, item in value.items() if item or key in ("diff", "lint")},
            [(path, it.location) for path, it in written.items() if it.text],
            self._renames,
        )

    def _create(self, path: str, file_patch: FilePatch) -> None:
        if path in self._existing:
            raise PatchError("it exists already. Update it, or delete it first.")
        lines = [f"{row[1:]}\n" for hunk in file_patch.hunks for row in hunk.rows]
        content, deletion = self._deleted.pop(path, (_Content(path, None), {}))
        content.text = unmask_content(self._mask, "".join(lines), content.original)
        if content.original is not None:  # deleting a file and adding it again overwrites it
            self._renames = [step for step in self._renames if step is not deletion]
            content.text, content.encoding = file_format.encode_like(
                content.original, content.text, self.notices
            )
        self._existing[path] = content
        self._add_diff(Document(""), [Edit(0, 0, lines)], None, file_patch.path)

    def _delete(self, path: str) -> None:
        content = self._existing.pop(path)
        if content.location == path:  # the path is not a symbolic link
            content.text = None
        if content.original is not None:
            self._renames.append({"action": "delete", "path": path})
            if content.location == path:
                self._deleted[path] = content, self._renames[-1]

    def _update(self, content: _Content, file_patch: FilePatch) -> None:
        document, edits = Document(""), []
        if file_patch.hunks:
            text = _current_text(content, file_patch.path, self.notices)
            document = Document(text, checkpoint, self._mask)
            notices: list[str] = []
            edits = apply_hunks(document, self._unmask_hunks(file_patch.hunks, text), notices)
            self.notices += [f"{file_patch.path}: {notice}" for notice in notices]
            content.text = document.apply_edits(edits)
        self._add_diff(document, edits, file_patch.path, file_patch.to or file_patch.path)

    def _unmask_hunks(self, hunks: list[Hunk], original: str) -> list[Hunk]:
        """Restore the secrets in the hunks. The lines are joined, because each `unmask` may scan the file."""
        quoted = "\n".join(line for hunk in hunks for line in (*hunk.hints, *hunk.rows))
        lines = iter(unmask(self._mask, quoted, original).split("\n"))
        return [
            replace(hunk, hints=[next(lines) for _ in hunk.hints], rows=[next(lines) for _ in hunk.rows])
            for hunk in hunks
        ]

    def _move(self, path: str, name: str) -> None:
        to = self._paths[name]
        if to in self._existing:
            raise PatchError(f"it cannot be moved to {name}, which exists.")
        self._deleted.pop(to, None)
        content = self._existing[to] = self._existing.pop(path)
        if content.location == path:  # the path is not a symbolic link
            content.location = to
        if content.original is not None:
            self._renames.append({"action": "move", "path": path, "to": to})
        self._touched[to] = None

    def _add_diff(self, document: Document, edits: list[Edit], old: str | None, new: str | None) -> None:
        self._diffs.append(unified_diff(document, edits, old, new, self._diff_chars))
        self._diff_chars -= len(self._diffs[-1])


def _current_text(content: _Content, name: str, notices: list[str]) -> str:
    if content.text is not None:
        return content.text
    if content.original is None or len(content.original.data) < content.original.size:
        raise PatchError("spell its path the same way throughout the patch.")
    return decode_file(content.original, name, notices)
