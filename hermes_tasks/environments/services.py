"""Builds the objects that manage one worker's environments."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from hermes_tasks.environments.attacher import Attacher
from hermes_tasks.environments.background_jobs import BackgroundJobs
from hermes_tasks.environments.backoff import Backoff
from hermes_tasks.environments.checkout import Checkouts
from hermes_tasks.environments.connector import GuestConnector
from hermes_tasks.environments.copy_places import CopyPlaces
from hermes_tasks.environments.copy_upkeep import CopyUpkeep
from hermes_tasks.environments.eviction import Evictor
from hermes_tasks.environments.guest_replacer import GuestReplacer
from hermes_tasks.environments.heads import Heads
from hermes_tasks.environments.launcher import GuestLauncher
from hermes_tasks.environments.lifecycle import Lifecycle
from hermes_tasks.environments.lifetimes import LifetimeUpdater
from hermes_tasks.environments.manager import EnvironmentManager
from hermes_tasks.environments.monitor import EnvironmentMonitor
from hermes_tasks.environments.places import BackendProvider
from hermes_tasks.environments.process_events import ProcessEventWriter
from hermes_tasks.environments.provisioner import Provisioner
from hermes_tasks.environments.pruner import Pruner
from hermes_tasks.environments.saver import Saver
from hermes_tasks.environments.saves import SaveWriter
from hermes_tasks.environments.sweep import Sweeper
from hermes_tasks.environments.temporary_guests import TemporaryGuests
from hermes_tasks.environments.trees import TreeTransfers
from hermes_tasks.environments.warm_pool import WarmPool
from hermes_tasks.environments.workspaces import WorkspaceMaintenance
from hermes_tasks.snapshots.health import WorkerStore
from hermes_tasks.snapshots.location import get_secrets
from hermes_tasks.store.connection import Store
from hermes_tasks.store.copies import CopyRecords
from hermes_tasks.store.environments import EnvironmentStore
from hermes_tasks.store.heads import HeadRecords
from hermes_tasks.store.locks import SessionLocks
from hermes_tasks.store.summaries import add_stored_bytes
from hermes_tasks.store.workspaces import WorkspaceStore


class SnapshotServices(NamedTuple):
    """What the operations on snapshots work with."""

    heads: Heads
    trees: TreeTransfers
    saver: Saver
    provider: BackendProvider
    worker_store: WorkerStore


class EnvironmentServices:
    """The objects that manage one worker's environments. Each uses only those that are built before it.

    `get_lease_id` returns the id of the worker's current lease. With `linger`, a guest whose worker
    disconnects waits for another worker. Without it, the guest exits.
    """

    def __init__(
        self,
        store: Store,
        get_lease_id: Callable[[], str],
        provider: BackendProvider,
        worker_store: WorkerStore,
        *,
        linger: bool,
    ) -> None:
        self.worker_store = worker_store
        self.records = records = EnvironmentStore(store, get_lease_id)
        workspaces, locks = WorkspaceStore(store), SessionLocks(store)
        self.heads = Heads(store, HeadRecords(store, get_lease_id), locks, worker_store)
        self.trees = TreeTransfers(worker_store, partial(add_stored_bytes, store))
        jobs, backoff = BackgroundJobs(), Backoff()

        # Starting a guest, connecting to it, and assigning it to a session.
        process_events = ProcessEventWriter(store)
        connector = GuestConnector(provider, process_events)
        launcher = GuestLauncher(store.address, connector, get_secrets(worker_store.snapshot_store.location))
        self.warm_pool = WarmPool(provider, records, launcher)
        checkouts = Checkouts(self.heads, self.trees, workspaces, worker_store)
        self.provisioner = Provisioner(
            provider, records, launcher, self.warm_pool, process_events, checkouts, linger=linger
        )

        # Deciding when an environment is created, reattached or ended.
        replacer = GuestReplacer(records, process_events)
        attacher = Attacher(store, provider, records, connector, self.provisioner)
        writer = SaveWriter(self.heads, self.trees, checkouts, records, worker_store)
        self.saver = Saver(attacher.held, writer, self.heads.records, worker_store)
        self.lifecycle = lifecycle = Lifecycle(
            store,
            provider,
            records,
            workspaces,
            locks,
            jobs,
            attacher,
            self.provisioner,
            replacer,
            self.saver,
        )
        lifetimes = LifetimeUpdater(store, provider, records, jobs, self.provisioner)

        # What drives the lifecycle: calls, a timer, the worker's heartbeat, and Celery beat.
        self.manager = EnvironmentManager(store, lifecycle, lifetimes, replacer)
        self.snapshots = SnapshotServices(self.heads, self.trees, self.saver, provider, worker_store)
        self.monitor = EnvironmentMonitor(lifecycle, lifetimes, self.saver)
        self.maintenance = WorkspaceMaintenance(provider, workspaces, locks, jobs, backoff, lifecycle)
        self.sweeper = Sweeper(provider, records, jobs, backoff, lifecycle, lifetimes, self.maintenance)
        self.pruner = Pruner(store, get_lease_id, provider, worker_store)

        # Copies that have no environment.
        self.copies = CopyRecords(store, get_lease_id)
        self.copy_places = CopyPlaces(provider, worker_store)
        guests = TemporaryGuests(provider, connector, self.copies)
        self.evictor = Evictor(provider, guests, self.copies, workspaces, locks, self.heads, self.trees)
        self.upkeep = CopyUpkeep(
            self.copy_places, self.copies, self.evictor, lifecycle, self.maintenance, worker_store
        )
