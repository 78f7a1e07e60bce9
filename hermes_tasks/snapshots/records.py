"""The records in the snapshot store. They are stored as JSON, under these field names.

Times are Unix seconds on Redis's clock, so that records from different workers can be compared.
"""

from typing import Any, Literal

from hermes_tasks.model.result import Message

Part = Literal["workspace", "home"]


class ChunkRef(Message):
    """Names a chunk: the id of the pack that holds it, and the SHA-256 of its bytes, both in hexadecimal."""

    pack: str
    hash: str


class Tree(Message):
    """A folder and everything in it."""

    manifest: ChunkRef
    digest: str
    """Equal for equal trees, whichever packs hold their chunks."""
    size: int
    """The bytes in its files."""
    entries: int
    path: str
    """Where the folder was, as the guest saw it."""
    skipped: list[str] = []
    """Some of the paths that could not be read. If there are any, the tree is not a full copy."""


class Contents(Message):
    """What a save or a snapshot keeps of a session. A part is None if it was not kept."""

    workspace: Tree | None = None
    home: Tree | None = None
    shells: dict[str, Any] | None = None
    """The directories and exported variables, as the guest's `export_shells` returns them."""


class Origin(Message):
    """Identifies a snapshot's session after Redis has lost it. A session may have snapshots and no head."""

    profile: str
    id: str
    labels: dict[str, str]


class SnapshotRecord(Message):
    """A snapshot, which a user can list and restore."""

    id: str
    name: str | None
    time: float
    contents: Contents
    origin: Origin | None = None


class Head(Message):
    """A session's latest save, from which its next environment starts."""

    generation: int
    """Issued by Redis, only to the worker that may move the head. The highest one is the head."""
    time: float
    """When the contents began to be read."""
    place: str | None
    """The place whose copy continues from this save, and so may be newer. Any other copy is stale."""
    is_fork: bool = False
    """Whether a fork has made it, and no environment has started from it yet."""
    borrowed: str | None = None
    """A digest of the borrowed folder in which the shells were saved, if any."""
    is_home_ephemeral: bool = False
    """Whether the home folder was one that ends with its environment, and so is not part of the copy."""
    boot_id: str = ""
    """That of the live copy's machine. A restart can cost a disk its latest writes, even saved ones."""
    left_copies: dict[str, dict[str, str]] = {}
    """For each place that had the live copy before, the digests of the parts that were last saved there."""
    profile: str | None
    """It and `name` are None for a workspace whose session Redis does not know."""
    name: str | None
    labels: dict[str, str] = {}
    retention_seconds: float
    contents: Contents
