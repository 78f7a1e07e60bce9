"""The worker process: it creates the parts, runs until a signal arrives, and shuts them down."""

import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from hermes_tasks.backends import guest_sources
from hermes_tasks.backends.base import BackendContext
from hermes_tasks.broker.consumer import TaskConsumer
from hermes_tasks.catalog.sources.manager import SourceManager
from hermes_tasks.codemode.javascript import RUN_CODE
from hermes_tasks.codemode.python import EXECUTE_CODE
from hermes_tasks.codemode.ticket import issue_ticket
from hermes_tasks.common import heap
from hermes_tasks.common.threads import run_in_thread
from hermes_tasks.common.timings import TIMINGS
from hermes_tasks.config.loading import ConfigSource
from hermes_tasks.config.state import StateFolder
from hermes_tasks.config.worker_config import load_worker_config
from hermes_tasks.environments.services import EnvironmentServices
from hermes_tasks.execution.active_calls import ActiveCalls
from hermes_tasks.execution.call_runner import CallRunner
from hermes_tasks.execution.gateway_tools import GatewayToolProxy
from hermes_tasks.execution.running_call import CallDependencies
from hermes_tasks.execution.runtime_config import WorkerServices
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import ConfigError, HermesTasksError
from hermes_tasks.monitoring.observer import CallObserver
from hermes_tasks.offload import jobs
from hermes_tasks.policy.hooks import Hooks
from hermes_tasks.snapshots.health import WorkerStore
from hermes_tasks.snapshots.location import choose_namespace, get_private_paths, get_secrets
from hermes_tasks.store import deletions, recovery, workers
from hermes_tasks.store.connection import Store
from hermes_tasks.store.mailbox import LinkTable
from hermes_tasks.store.workers import StoreStatus, WorkerIdentity, WorkerManifest
from hermes_tasks.tools.builtin import BUILTIN_TOOLS
from hermes_tasks.tools.deferred import ACCESS_TOOLS
from hermes_tasks.worker import resources
from hermes_tasks.worker.config_watcher import ConfigWatcher
from hermes_tasks.worker.drain import Drain
from hermes_tasks.worker.handover import Handover
from hermes_tasks.worker.lease import Lease
from hermes_tasks.worker.manifest import ManifestPublisher
from hermes_tasks.worker.name_lock import WorkerNameLock
from hermes_tasks.worker.notifications import WorkerListener
from hermes_tasks.worker.places import PlaceRegistry
from hermes_tasks.worker.queue_selector import QueueSelector
from hermes_tasks.worker.reconciliation import CallReconciler
from hermes_tasks.worker.revokes import RevokeListener
from hermes_tasks.worker.store_deletions import StoreDeletions
from hermes_tasks.worker.store_move import StoreMove

FIRST_PROBE_TIMEOUT = 5
LISTING_TIMEOUT = 20
logger = logging.getLogger(__name__)


class Worker:
    """One worker process. The constructor checks the configuration and the broker, and `run` serves calls."""

    _consumer: TaskConsumer

    def __init__(
        self,
        address: BrokerAddress,
        config: ConfigSource,
        pool: ConfigSource,
        state_dir: str | None,
        name: str | None = None,
        *,
        store_location: str | None = None,
        embedded: bool = False,
    ) -> None:
        resources.raise_descriptor_limit()
        heap.use_single_heap(heap.WORKER_MMAP_THRESHOLD_BYTES)
        worker_config = load_worker_config(config, pool)
        if not worker_config.served:
            raise ConfigError("The pool's backends and profiles match no profile in the configuration.")
        self.store = Store(address)
        self.store.ping()
        workers.check_rights(self.store)
        state = StateFolder.open(state_dir)
        self.identity = _acquire_identity(self.store, state, name)
        self.lease: Lease | None = None
        """None until `run` has joined the fleet."""
        self.observer = CallObserver()
        self.sends_task_events = False
        """Like `observer`, this may be changed before `run`."""
        self._is_embedded = embedded
        self._must_stop_at_once = threading.Event()

        # An embedded stack has its own Redis, so a fleet's sweep would take its containers for orphans.
        namespace = f"{address.namespace}-embedded-{state.id[:12]}" if embedded else address.namespace
        store_namespace = choose_namespace(address, embedded=embedded) if store_location else namespace
        self.worker_store = WorkerStore(store_location, state, store_namespace)
        self.worker_store.snapshot_store.recall_deletion_time = partial(deletions.read_time, self.store)
        self.worker_store.start()
        location = self.worker_store.snapshot_store.location
        private_paths: tuple[Path, ...] = (Path(address.socket_path),) if address.socket_path else ()
        private_paths += get_private_paths(location) if store_location else ()
        # A private broker's password is in no file or variable, so no command can print it.
        passwords = [] if embedded and address.socket_path else address.passwords
        self.services = WorkerServices(
            built_in_tools={it.name: it for it in (*BUILTIN_TOOLS, EXECUTE_CODE, RUN_CODE, *ACCESS_TOOLS)},
            source_manager=SourceManager(issue_ticket),
            hooks=Hooks(),
            private_paths=(state.path, *private_paths),
            secrets=dict.fromkeys(passwords, "broker_password") | get_secrets(location),
        )
        self.config_watcher = ConfigWatcher(config, pool, worker_config, self.services)
        self.config_watcher.on_reload = self._on_config_reload
        backend_context = BackendContext(namespace, self.identity.name, state, private_paths)
        self._places = PlaceRegistry(self.config_watcher, backend_context)
        self._manifest = ManifestPublisher(
            self.config_watcher, self._places, self.services.source_manager, self.worker_store
        )
        self._places.probe()
        self._places.wait_for_probes(FIRST_PROBE_TIMEOUT)
        self.worker_store.wait_for_probe(FIRST_PROBE_TIMEOUT)

        self.environments = EnvironmentServices(
            self.store, self._get_lease_id, self._places, self.worker_store, linger=not embedded
        )
        self._store_move = StoreMove(
            self.store, self.environments.heads.records, self.worker_store, namespace
        )
        self._manifest.list_saved_places = self.environments.upkeep.list_place_ids
        self.active_calls = ActiveCalls()
        interrupt_read = partial(workers.wake, self.store, self.identity.queue)
        self._queue_selector = QueueSelector(address.namespace, self.identity.queue, interrupt_read)

    def run(self, on_ready: Callable[[], object], on_signal: Callable[[], object] | None = None) -> int:
        """Serve calls until the worker is told to stop, and return the process's exit code.

        `on_signal` replaces the graceful shutdown. It runs in its own thread, and must end the process.
        """
        jobs.fork_server.start()
        self._store_move.start()
        with ExitStack() as cleanup:
            self._join_fleet(cleanup)
            cleanup.callback(self.environments.lifecycle.detach_all)
            cleanup.callback(self.environments.upkeep.save_before_stop, self._must_stop_at_once.is_set)
            cleanup.callback(self.environments.saver.save_all, self._must_stop_at_once.is_set)
            cleanup.callback(self.environments.warm_pool.close)
            self.environments.warm_pool.start()
            self.environments.monitor.start()
            self._start_upkeep()
            self._list_stored_sessions()
            self.environments.pruner.skip_if_empty()
            cleanup.callback(RevokeListener(self.store).close)
            self._queue_selector.configure(self._manifest.build())
            self._consumer = TaskConsumer(
                self.store.address,
                self.identity.name,
                [self.identity.queue, *self._queue_selector.profiles_by_queue],
                self._queue_selector,
                run_call=self._make_call_runner().run,
                sweep=self._sweep,
                on_ready=partial(self._on_consumer_ready, on_ready),
                sends_task_events=self.sends_task_events,
            )
            self._install_signal_handlers(on_signal)
            return self._consumer.run()

    # Starting

    def _join_fleet(self, cleanup: ExitStack) -> None:
        # These connections are separate, so that no load of calls can delay a heartbeat or a cancellation.
        # Their timeout leaves time for a second attempt before the lease expires.
        store = Store(self.store.address, connections=3, reply_timeout=TIMINGS.lease / 2)
        store_deletions = StoreDeletions(self.store, self._get_lease_id, self.worker_store)
        self.lease = lease = Lease(
            store,
            self.identity,
            self._manifest.build,
            CallReconciler(store, self.identity.name, self.active_calls),
            get_store_status=self.get_store_status,
            on_lost=self._on_lease_lost,
            on_workspace_work=self.environments.maintenance.schedule,
            on_deletions=store_deletions.schedule,
        )
        store_deletions.start()
        cleanup.callback(lease.release)
        drain = Drain(
            self.store,
            self.identity,
            lease,
            self.environments,
            self.active_calls,
            get_grace_seconds=lambda: self.config_watcher.loaded.worker_config.grace_seconds,
            pause_queues=self._queue_selector.set_paused,
        )
        listener = WorkerListener(
            store,
            self.identity.queue,
            self.active_calls,
            lease.request_heartbeat,
            on_drain=drain.request,
            on_copy_wanted=self.environments.upkeep.save_wanted,
        )
        cleanup.callback(listener.close)

    def _start_upkeep(self) -> None:
        # Embedded stacks can share a state folder, and one's Redis does not know what another is using. So
        # they remove no copy, and only `up`, which has the fleet's namespace in the store, saves any.
        if not self._is_embedded:
            self.environments.upkeep.start(lambda: self.config_watcher.loaded.worker_config.eviction_seconds)
        elif self.worker_store.snapshot_store.namespace == self.store.address.namespace:
            self.environments.upkeep.start(None)

    def _list_stored_sessions(self) -> None:
        """Tell an embedded stack's Redis, which is usually new, of the sessions in a shared store."""
        if self._is_embedded and self.worker_store.is_shared and self.worker_store.is_available:
            # Pruning lists whatever a failure or the time limit leaves out.
            wait([run_in_thread("list-sessions", self.environments.heads.read_unknown)], LISTING_TIMEOUT)

    def _make_call_runner(self) -> CallRunner:
        dependencies = CallDependencies(
            store=self.store,
            links=LinkTable(self.store.address),
            services=self.services,
            get_config=self.config_watcher.current,
            environments=self.environments.manager,
            snapshots=self.environments.snapshots,
            active_calls=self.active_calls,
            gateway_tools=GatewayToolProxy(self.store, self.active_calls, self._get_lease_id),
            observer=self.observer,
            on_suspend=self._queue_selector.set_suspended,
        )
        return CallRunner(dependencies, self.identity.name, self._get_lease_id)

    def _on_consumer_ready(self, on_ready: Callable[[], object]) -> None:
        self._manifest.start(self._publish)
        self.config_watcher.start()
        on_ready()

    # Serving

    def get_store_status(self) -> StoreStatus:
        (state, reason), saver = self.worker_store.health, self.environments.saver.status()
        idle_ages = self.environments.upkeep.list_unsaved_ages()
        return StoreStatus(
            location=self.worker_store.snapshot_store.location,
            state=state,
            reason=reason,
            saves=saver.saves,
            failures=saver.failures,
            unsaved=saver.unsaved + len(idle_ages),
            oldest_unsaved_seconds=round(max([saver.oldest_unsaved_seconds, *idle_ages])),
            unmoved=self.worker_store.unmoved_sessions,
        )

    def _get_lease_id(self) -> str:
        assert self.lease is not None
        return self.lease.id

    def _on_lease_lost(self) -> None:
        histories = dict(self.active_calls.histories)
        self.active_calls.cancel_all("worker_lost")
        # No worker will take over a call that has ended, as in a wipe, so its guest must not wait for one.
        with suppress(HermesTasksError):
            for call_id in recovery.find_ended(self.store, list(histories)):
                histories[call_id].executions.forget(call_id)
        self.environments.lifecycle.detach_all()

    def _on_config_reload(self) -> None:
        self._places.probe()
        self._manifest.publish_if_changed()

    def _publish(self, manifest: WorkerManifest) -> None:
        self._queue_selector.configure(manifest)
        self._consumer.add_queues(self._queue_selector.profiles_by_queue)
        workers.publish(self.store, self._get_lease_id(), manifest)
        self._queue_selector.refresh_read()

    def _sweep(self) -> None:
        heap.release_free_memory()
        if self.environments.upkeep.is_paused:  # a drained worker must not take environments over
            return
        self.environments.pruner.start_if_due()
        self.environments.sweeper.sweep(orphans=not self._is_embedded)

    # Stopping

    def _install_signal_handlers(self, on_signal: Callable[[], object] | None) -> None:
        def handle(signum: int, _frame: object) -> None:
            stop = on_signal
            if stop is None:
                stop = partial(self._stop, at_once=signum == signal.SIGQUIT or self._consumer.is_stopping)
                self._consumer.request_stop()
            # The interrupted thread may hold any lock that stopping needs, so another thread does it.
            threading.Thread(target=stop, daemon=True).start()

        for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
            signal.signal(signum, handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` has it ignored
            signal.signal(signal.SIGHUP, handle)

    def _stop(self, *, at_once: bool) -> None:
        """Hand the sessions and their calls over. Cancel the calls that outlast the grace period here."""
        assert self.lease is not None
        self.lease.withdraw("stopping")
        self._consumer.wake()
        if at_once:
            self._must_stop_at_once.set()
        else:
            self.environments.saver.prepare_to_stop()
            grace = self.config_watcher.current().worker_config.grace_seconds
            logger.info(
                "Stopping once the running calls have ended or moved, in %g s, or at a second signal.", grace
            )
            Handover(self.store, self._get_lease_id, self.active_calls).run(grace)
        logger.info("Cancelling the running calls.")
        self.active_calls.halt()


def _acquire_identity(store: Store, state: StateFolder, name: str | None) -> WorkerIdentity:
    """Lock a worker name in the state folder, and choose the queue of this run."""
    namespace = store.address.namespace
    name_lock = WorkerNameLock.acquire(state, namespace, name)
    # The queue is new at each start, so that it holds no message meant for an earlier process.
    queue = f"{namespace}.worker.{name_lock.name}.{secrets.token_hex(4)}"
    name_lock.record_queue(queue, workers.live_queues(store))
    return WorkerIdentity(
        name=name_lock.name,
        worker_id=name_lock.worker_id,
        queue=queue,
        host=socket.gethostname(),
        pid=os.getpid(),
        guest_code=guest_sources.get_digest(),
    )
