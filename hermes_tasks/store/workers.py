"""Workers' leases, and the profiles that they publish."""

import json
from contextlib import suppress
from typing import Literal, NamedTuple

from redis.exceptions import NoPermissionError, ResponseError

from hermes_tasks.model.errors import ConfigError
from hermes_tasks.model.formats import FORMAT, NewerFormatError, OlderWorkersError
from hermes_tasks.model.result import Message
from hermes_tasks.store.connection import Store
from hermes_tasks.store.migration import earlier_workers
from hermes_tasks.toolsets.scope import ToolManifest

UNREACHED = "unreached"
"""The destination or place of a profile whose backend the worker has not reached."""


class WorkerIdentity(Message):
    name: str
    worker_id: str
    """The same for a worker and its restarts, and for no two that are alive."""
    queue: str
    host: str
    pid: int


class ServedProfile(Message):
    backend: str
    destination: str
    """Where the profile's settings point."""
    place: str
    """Where that is from this worker. Workers with the same place reach the same workspaces."""
    workspace: Literal["own", "borrowed", "none"]
    """Whether a session has a workspace of its own, uses a given folder, or keeps no files."""
    limits: str
    """The profile's `limits`, as JSON."""


class WorkerManifest(Message):
    concurrency: int
    profiles: dict[str, ServedProfile]
    tool_manifests: dict[str, str]
    """Empty for a profile that it knows of and does not serve."""
    sources: str = "[]"
    """The condition of its MCP servers and plugins, as JSON."""


class Heartbeat(NamedTuple):
    running: dict[str, str]
    """The calls that the worker is down as running, each with why it is cancelled."""
    places: list[str]
    """Where it has workspaces to list, measure or remove."""


def join(store: Store, identity: WorkerIdentity, service: WorkerManifest, *, had_lease: bool) -> str:
    earlier = json.dumps(earlier_workers(store))
    lease = store.run("join", identity.model_dump_json(), service.model_dump_json(), int(had_lease), earlier)
    if lease is None:
        raise OlderWorkersError
    return str(lease)


def publish(store: Store, lease: str, service: WorkerManifest) -> None:
    store.run("publish_manifest", lease, service.model_dump_json())


def heartbeat(store: Store, lease: str) -> Heartbeat | None:
    """Gives None if the lease has been reaped."""
    reply = store.run("heartbeat", lease)
    return None if reply is None else Heartbeat(dict(reply[0]), reply[1])


def live_queues(store: Store) -> dict[str, str]:
    """The queue of each live worker of this format, by its seat."""
    with store.commands() as commands:
        leases = commands.zrangebyscore(store.key("leases"), commands.time()[0] * 1000, "+inf")
        records = [commands.hmget(store.key("lease", it), "format", "seat", "queue") for it in leases]
    return {seat: queue for found, seat, queue in records if found == str(FORMAT)}


def drain(store: Store, lease: str) -> None:
    store.run("drain", lease)


def leave(store: Store, lease: str) -> None:
    store.run("leave", lease)


def wake(store: Store, queue: str) -> None:
    store.run("wake", queue)


def request_sweeps(store: Store, spacing_seconds: float) -> None:
    store.run("request_sweeps", int(spacing_seconds * 1000))


def read_tool_manifest(store: Store, profile: str, session: str = "") -> ToolManifest | None:
    published = store.run("read_tool_manifest", profile, session)
    if not published:
        return None
    facts = json.loads(published)
    if facts["version"] > FORMAT:
        raise NewerFormatError(f"What workers publish of the profile {profile}", facts["version"])
    return ToolManifest.model_validate(facts)


def known_profiles(store: Store) -> list[str] | None:
    """The published profiles, or None while no worker is there to say that the list is complete."""
    with store.commands() as commands:
        return commands.hkeys(store.key("offers")) if commands.zcard(store.key("leases")) else None


def check_rights(store: Store) -> None:
    """A user that may hold a lease and not read a queue would make a worker that only seems alive."""
    with store.commands() as commands, suppress(ResponseError):
        try:
            # Redis checks the rights first, and then rejects this timeout instead of waiting.
            commands.brpop(f"{store.address.namespace}.worker", -1)
        except NoPermissionError:
            raise ConfigError(
                f"The user in the URL of the broker at {store.address} may not take calls from its queues. "
                "Use one with the rights of 'worker' in broker_config/users.acl."
            ) from None
