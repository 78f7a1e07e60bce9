"""Manages workers' leases, and publishes and reads what each worker serves."""

import json
from contextlib import suppress
from typing import Literal, NamedTuple

from redis.exceptions import NoPermissionError, ResponseError

from hermes_tasks.model.errors import ConfigError
from hermes_tasks.model.formats import FORMAT, NewerFormatError, OlderWorkersError
from hermes_tasks.model.result import Message
from hermes_tasks.store.connection import Store
from hermes_tasks.store.migration import prepare_migration
from hermes_tasks.toolsets.scope import ToolManifest

UNREACHED = "unreached"
"""The destination or place of a profile whose backend the worker has not reached."""
Withdrawal = Literal["stopping", "draining", "drained"]
"""Why a live worker is out of service."""


class WorkerIdentity(Message):
    """Who a worker is, and where its calls go."""

    name: str
    worker_id: str
    """It stays the same when the worker restarts, and no two live workers share it."""
    queue: str
    host: str
    pid: int
    guest_code: str
    """The digest of the code that it sends to guests."""


class ServedProfile(Message):
    """How one worker serves one profile. It is stored as JSON, under these field names."""

    backend: str
    destination: str
    """Where the profile's settings point."""
    place: str
    """What this worker reaches there. Workers with the same place reach the same workspaces."""
    workspace: Literal["own", "borrowed", "none"]
    """Whether a session has a workspace of its own, uses a given folder, or keeps no files."""
    limits: str
    """The profile's `limits`, as JSON."""
    reattach_seconds: float = 0
    """How long the worker's recoverable calls wait for another worker."""


class WorkerManifest(Message):
    """All that a worker publishes about its configuration."""

    concurrency: int
    profiles: dict[str, ServedProfile]
    tool_manifests: dict[str, str]
    """Each profile's `ToolManifest` as JSON. It is empty for a configured profile that is not served."""
    recoverable: str = ""
    """The operations whose calls can be taken over, and such tools as `tool:<name>`, separated by spaces."""
    sources: str = "[]"
    """The state of the worker's MCP servers and plugins, as JSON."""
    store: str = ""
    """The id of the worker's snapshot store, if it is known."""
    saves_at: str = ""
    """The places at which it can save a copy that has no environment, separated by spaces."""
    shares_store: bool = False
    """Whether its store was given with `--store`."""


class StoreStatus(Message):
    """How a worker's snapshot store and its saves are doing. It is sent with each heartbeat."""

    location: str
    state: str
    """`up`, `slow`, `full` or `down`."""
    reason: str = ""
    saves: int = 0
    failures: int = 0
    unsaved: int = 0
    oldest_unsaved_seconds: int = 0
    unmoved: int = 0
    """The sessions that have yet to be moved from the worker's default store."""


class Heartbeat(NamedTuple):
    """The reply to a heartbeat."""

    running: dict[str, str]
    """The calls that Redis has as running under the lease, each with why it is cancelled, or else ""."""
    places: list[str]
    """The worker's places that have workspaces to list, measure or remove."""
    has_deletions: bool
    """Whether the worker's snapshot store has deleted sessions to remove."""


def join(store: Store, identity: WorkerIdentity, manifest: WorkerManifest, *, had_lease: bool) -> str:
    """Publish a worker's manifest under a new lease, and return the lease."""
    lease = store.run(
        "join",
        identity=identity.model_dump_json(),
        manifest=manifest.model_dump_json(),
        had_lease=had_lease,
        earlier_workers=json.dumps(prepare_migration(store)),
    )
    if lease is None:
        raise OlderWorkersError
    return str(lease)


def publish(store: Store, lease: str, manifest: WorkerManifest) -> None:
    store.run("publish_manifest", lease=lease, manifest=manifest.model_dump_json())


def heartbeat(store: Store, lease: str, status: StoreStatus) -> Heartbeat | None:
    """Renew a lease, and sweep. Return None if the lease has been reaped."""
    reply = store.run(
        "heartbeat", lease=lease, store_state=status.state, store_status=json.dumps(status.model_dump())
    )
    if reply is None:
        return None
    running, places, has_deletions = reply
    return Heartbeat(dict(running), places, bool(has_deletions))


def live_queues(store: Store) -> dict[str, str]:
    """Return the queue of each live worker of this format, by its worker id."""
    with store.commands() as commands:
        leases = commands.zrangebyscore(store.key("leases"), commands.time()[0] * 1000, "+inf")
        # `seat` is the stored name of the worker id.
        records = [commands.hmget(store.key("lease", it), "format", "seat", "queue") for it in leases]
    return {worker_id: queue for stored_format, worker_id, queue in records if stored_format == str(FORMAT)}


def withdraw(store: Store, lease: str, reason: Withdrawal | None) -> None:
    """Stop routing calls to a worker, which keeps its lease. Without a reason, let it publish again."""
    store.run("withdraw", lease=lease, reason=reason)


def leave(store: Store, lease: str) -> None:
    """Remove a worker's lease. Any call that is still running under it is orphaned or lost."""
    store.run("leave", lease=lease)


def wake(store: Store, queue: str) -> None:
    """End a worker's blocking read of its own queue, by pushing an empty task."""
    store.run("wake", queue=queue)


def request_sweeps(store: Store, min_interval: float) -> None:
    """Run one tick of beat. A worker gets at most one `sweep` task in `min_interval` seconds."""
    store.run("request_sweeps", min_interval_ms=int(min_interval * 1000))


def read_tool_manifest(store: Store, profile: str, session: str = "") -> ToolManifest | None:
    """Return a profile's tools as the session's owner has them, or else as they were last published."""
    published = store.run("read_tool_manifest", profile=profile, session_key=session)
    if not published:
        return None
    fields = json.loads(published)
    if fields["version"] > FORMAT:
        raise NewerFormatError(f"What workers publish of the profile {profile}", fields["version"])
    return ToolManifest.model_validate(fields)


def known_profiles(store: Store) -> list[str] | None:
    """Return the published profiles, or None if there is no worker, since the list may then be incomplete."""
    with store.commands() as commands:
        return commands.hkeys(store.key("offers")) if commands.zcard(store.key("leases")) else None


def check_rights(store: Store) -> None:
    """Raise `ConfigError` if the Redis user may not read the queues.

    Such a user could still hold a lease, and its worker would look alive and never run a call.
    """
    with store.commands() as commands, suppress(ResponseError):
        try:
            # Redis checks the rights first, and then rejects this timeout instead of waiting.
            commands.brpop(f"{store.address.namespace}.worker", -1)
        except NoPermissionError:
            raise ConfigError(
                f"The user in the URL of the broker at {store.address} may not take calls from its queues. "
                "Use one with the rights of 'worker' in broker_config/users.acl."
            ) from None
