"""Workers' leases, and the profiles that they publish."""

from hermes_tasks.model.result import Message
from hermes_tasks.model.scope import Offer
from hermes_tasks.store.connection import Store


class Served(Message):
    backend: str
    place: str
    """Workers with the same place reach the same workspaces."""


class Registration(Message):
    name: str
    seat: str
    """The same for a worker and its restarts, and for no two that are alive."""
    queue: str
    host: str
    pid: int
    concurrency: int
    profiles: dict[str, Served]
    offers: dict[str, str]


def join(store: Store, registration: Registration) -> str:
    return str(store.run("join", registration.model_dump_json()))


def heartbeat(store: Store, lease: str) -> dict[str, str] | None:
    """The reasons of this worker's cancelled calls, by id, or None if its lease has been reaped."""
    cancelled = store.run("heartbeat", lease)
    return None if cancelled is None else dict(cancelled)


def leave(store: Store, lease: str) -> None:
    store.run("leave", lease)


def wake(store: Store, queue: str) -> None:
    store.run("wake", queue)


def offer(store: Store, profile: str) -> Offer | None:
    with store.commands() as commands:
        published = commands.hget(store.key("offers"), profile)
    return None if published is None else Offer.model_validate_json(published)


def known_profiles(store: Store) -> list[str] | None:
    """The published profiles, or None while no worker is there to say that the list is complete."""
    with store.commands() as commands:
        return commands.hkeys(store.key("offers")) if commands.zcard(store.key("leases")) else None
