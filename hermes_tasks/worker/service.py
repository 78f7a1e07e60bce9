"""A worker process: its parts put together, run until a signal, and taken down."""

import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from celery.app.trace import setup_worker_optimizations
from celery.worker import state as celery_state
from celery.worker.control import control_command
from kombu import Queue

from hermes_tasks.backends.base import BackendContext
from hermes_tasks.broker.app import make_app, node_name
from hermes_tasks.catalog.sources.manager import SourceManager
from hermes_tasks.codemode.javascript import RUN_CODE
from hermes_tasks.codemode.python import EXECUTE_CODE
from hermes_tasks.codemode.ticket import issue_ticket
from hermes_tasks.config.loading import ConfigSource
from hermes_tasks.config.snapshot import load_snapshot
from hermes_tasks.config.state import StateFolder
from hermes_tasks.environments.lifecycle import Lifecycle
from hermes_tasks.environments.manager import EnvironmentManager
from hermes_tasks.environments.sweep import sweep
from hermes_tasks.environments.workspaces import WorkspaceMaintenance
from hermes_tasks.execution.active_calls import ActiveCalls
from hermes_tasks.execution.call_runner import CallRunner
from hermes_tasks.execution.runtime_config import WorkerServices
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import ConfigError
from hermes_tasks.offload import jobs
from hermes_tasks.policy.hooks import Hooks
from hermes_tasks.store import workers
from hermes_tasks.store.connection import Store
from hermes_tasks.store.workers import WorkerIdentity, WorkerManifest
from hermes_tasks.tools.builtin import BUILTIN_TOOLS
from hermes_tasks.tools.deferred import CATALOG_TOOLS
from hermes_tasks.worker import resources
from hermes_tasks.worker.config_watcher import ConfigWatcher
from hermes_tasks.worker.lease import Lease
from hermes_tasks.worker.name_lock import WorkerNameLock
from hermes_tasks.worker.pool import MOST_THREADS, Pool, QueueCycle
from hermes_tasks.worker.queue_selector import QueueSelector
from hermes_tasks.worker.revokes import Revokes
from hermes_tasks.worker.tasks import register_tasks

logger = logging.getLogger(__name__)


class Worker:
    _lease: Lease
    sends_task_events = False

    def __init__(
        self,
        address: BrokerAddress,
        config: ConfigSource,
        pool: ConfigSource,
        state_dir: str | None,
        name: str | None = None,
        *,
        embedded: bool = False,
    ) -> None:
        resources.allow_descriptors()
        resources.share_one_heap()
        snapshot = load_snapshot(config, pool)
        if not snapshot.served:
            raise ConfigError("The pool's backends and profiles match no profile in the configuration.")
        self.store = Store(address)
        self.store.ping()
        workers.check_rights(self.store)
        state = StateFolder.open(state_dir)
        seat = WorkerNameLock.take(state, address.namespace, name)
        self.identity = WorkerIdentity(
            name=seat.name,
            worker_id=seat.id,
            # New at each start, so that nothing meant for an earlier process is waiting in it.
            queue=f"{address.namespace}.worker.{seat.name}.{secrets.token_hex(4)}",
            host=socket.gethostname(),
            pid=os.getpid(),
        )
        seat.check_in(self.identity.queue, workers.live_queues(self.store))
        # An embedded stack has a Redis of its own, so to a fleet's sweep its containers would look orphaned.
        namespace = f"{address.namespace}-embedded-{state.id[:12]}" if embedded else address.namespace
        context = BackendContext(
            namespace, seat.name, state, tuple(map(Path, filter(None, [address.socket_path])))
        )
        self._embedded = embedded
        services = WorkerServices(
            {it.name: it for it in (*BUILTIN_TOOLS, EXECUTE_CODE, RUN_CODE, *CATALOG_TOOLS)},
            SourceManager(issue_ticket),
            Hooks(),
            (state.path, *context.private_paths),
            # A private broker's is in no file or variable, so nothing can print it.
            dict.fromkeys([] if embedded and address.socket_path else address.passwords, "broker_password"),
        )
        self.config_watcher = ConfigWatcher(config, pool, snapshot, services, context)
        self.lifecycle = Lifecycle(
            self.store, lambda: self._lease.id, self.config_watcher, linger=not embedded
        )
        self.active_calls = ActiveCalls()
        self._app = make_app(address)
        queue = self.identity.queue
        self._queue_selector = QueueSelector(
            address.namespace, queue, partial(workers.wake, self.store, queue)
        )

    def run(self, on_ready: Callable[[], object], on_signal: Callable[[], object] | None = None) -> int:
        """Gives the process's exit code. `on_signal` takes the place of the usual way of stopping."""
        jobs.fork_server.start()
        with ExitStack() as stack:
            let_go, work = self.lifecycle.detach_all, WorkspaceMaintenance(self.lifecycle)
            self._lease = Lease(
                self.store.address,
                self.identity,
                self.config_watcher.service,
                self.active_calls,
                let_go,
                work.start,
            )
            stack.callback(self._lease.release)
            stack.callback(let_go)
            stack.callback(self.lifecycle.provisioner.warm_pool.close)
            self.lifecycle.provisioner.warm_pool.keep_filled()
            stack.callback(Revokes(self.store).close)
            environments = EnvironmentManager(self.store, self.lifecycle)
            runner = CallRunner(
                self.store,
                self.config_watcher,
                self._queue_selector,
                environments,
                self._lease,
                self.active_calls,
            )
            register_tasks(self._app, runner.run, self._sweep)
            controller = self._controller(on_ready)
            for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
                if signal.getsignal(signum) != signal.SIG_IGN or signum != signal.SIGHUP:  # nohup
                    signal.signal(signum, partial(self._on_signal, controller, on_signal))
            controller.start()
            return int(controller.exitcode or 0)

    def _sweep(self) -> None:
        resources.return_free_memory()
        sweep(self.lifecycle, orphans=not self._embedded)

    def _controller(self, on_ready: Callable[[], object]) -> Any:
        app, own = self._app, self.identity
        Pool.queue_selector = self._queue_selector
        self._queue_selector.serve(self.config_watcher.service())
        app.conf.task_queues = list(map(_queue, [own.queue, *self._queue_selector.profiles_by_queue]))
        app.conf.broker_transport_options["queue_order_strategy"] = f"{QueueCycle.__module__}:QueueCycle"
        hostname = node_name(self.store.address.namespace, own.name)
        setup_worker_optimizations(app, hostname)
        was_ready = False

        def when_ready(consumer: Any) -> None:
            """Celery is ready anew after each outage."""
            nonlocal was_ready
            if not was_ready:
                was_ready = True
                self.config_watcher.watch(partial(self._publish, consumer))
                on_ready()

        return app.WorkController(
            hostname=hostname,
            pool_cls=Pool,
            concurrency=MOST_THREADS,
            without_mingle=True,
            without_gossip=True,
            task_events=self.sends_task_events,
            ready_callback=when_ready,
        )

    def _publish(self, consumer: Any, service: WorkerManifest) -> None:
        self._queue_selector.serve(service)
        for name in self._queue_selector.profiles_by_queue.keys() - self._app.amqp.queues.keys():
            self._app.amqp.queues.select_add(_queue(name))
            consumer.call_soon(self._consume, consumer, name)
        workers.publish(self.store, self._lease.id, service)
        self._queue_selector.reconsider()

    def _consume(self, consumer: Any, name: str) -> None:
        # Without one it is reconnecting, and will then take all that are selected.
        if consumer.task_consumer is not None:
            consumer.add_task_queue(name)

    def _on_signal(
        self, controller: Any, instead: Callable[[], object] | None, signum: int, _: object
    ) -> None:
        at_once = signum == signal.SIGQUIT or celery_state.should_stop is not None
        if instead is None:
            celery_state.should_stop = 0
        # The interrupted thread may hold any lock that the rest needs.
        threading.Thread(target=instead or partial(self._stop, controller, at_once), daemon=True).start()

    def _stop(self, controller: Any, at_once: bool) -> None:
        self._lease.drain()
        if controller.pool is not None:
            controller.pool.wake_loop()
        if not at_once:
            grace = self.config_watcher.current().snapshot.grace_seconds
            logger.info("Stopping once the running calls have ended, in %g s, or at a second signal.", grace)
            time.sleep(grace)
        logger.info("Cancelling the running calls.")
        self.active_calls.halt()


@control_command(name="shutdown")  # type: ignore[untyped-decorator]
def _shut_down(_state: object, **_: object) -> dict[str, str]:
    """Celery's own would neither hand the sessions over nor keep to the grace period."""
    os.kill(os.getpid(), signal.SIGTERM)
    return {"ok": "shutting down"}


def _queue(name: str) -> Any:
    """The scripts push straight onto the lists, so no binding has to be stored."""
    return Queue(name, routing_key=name, no_declare=True)
