"""Runs Celery's worker inside this process, without Celery's command line and signal handlers."""

import os
import signal
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

from celery.app.trace import setup_worker_optimizations
from celery.worker import state
from celery.worker import worker as celery_worker
from celery.worker.control import control_command
from kombu import Queue

from hermes_tasks.broker.app import make_app, node_name
from hermes_tasks.broker.tasks import register_tasks
from hermes_tasks.broker.thread_pool import MAX_THREADS, QueueCycle, QueuePolicy, ThreadPool
from hermes_tasks.model.address import BrokerAddress


class TaskConsumer:
    """Reads tasks from the queues, and calls `run_call` or `sweep` for each in a thread.

    A process can have only one, because Celery keeps a worker's state in module globals.
    """

    def __init__(
        self,
        address: BrokerAddress,
        worker_name: str,
        queues: Iterable[str],
        queue_policy: QueuePolicy,
        *,
        run_call: Callable[[str], str],
        sweep: Callable[[], None],
        on_ready: Callable[[], object],
        sends_task_events: bool,
    ) -> None:
        self._on_ready = on_ready
        self._celery_consumer: Any = None
        self._app = app = make_app(address)
        register_tasks(app, run_call, sweep)
        ThreadPool.queue_policy = queue_policy
        app.conf.task_queues = [_make_queue(name) for name in queues]
        app.conf.broker_transport_options["queue_order_strategy"] = f"{QueueCycle.__module__}:QueueCycle"
        hostname = node_name(address.namespace, worker_name)
        setup_worker_optimizations(app, hostname)
        # While it waits for the last tasks, Celery would give every new socket of the process a timeout,
        # which also makes its descriptor non-blocking. Calls and saves still open sockets then.
        celery_worker.default_socket_timeout = nullcontext
        self._controller = app.WorkController(
            hostname=hostname,
            pool_cls=ThreadPool,
            concurrency=MAX_THREADS,
            without_mingle=True,
            without_gossip=True,
            task_events=sends_task_events,
            ready_callback=self._on_connected,
        )

    def run(self) -> int:
        """Consume until `request_stop` is called and the running tasks have ended. Return the exit code."""
        self._controller.start()
        return int(self._controller.exitcode or 0)

    def add_queues(self, names: Iterable[str]) -> None:
        """Consume from those of the queues that are new. Any thread may call this after `on_ready`."""
        known = self._app.amqp.queues
        for name in set(names) - known.keys():
            known.select_add(_make_queue(name))
            self._celery_consumer.call_soon(self._consume_from, name)

    @property
    def is_stopping(self) -> bool:
        return state.should_stop is not None

    def request_stop(self) -> None:
        """Stop taking tasks when the event loop next wakes. This is safe in a signal handler."""
        state.should_stop = 0  # the exit code

    def wake(self) -> None:
        """Wake the event loop, so that it notices a request to stop. This is not safe in a signal handler."""
        if self._controller.pool is not None:
            self._controller.pool.wake_event_loop()

    def _on_connected(self, celery_consumer: Any) -> None:
        # Celery calls this again after each outage.
        if self._celery_consumer is None:
            self._celery_consumer = celery_consumer
            self._on_ready()

    def _consume_from(self, name: str) -> None:
        # While Celery reconnects it has no task consumer. It then consumes from all selected queues anyway.
        if self._celery_consumer.task_consumer is not None:
            self._celery_consumer.add_task_queue(name)


@control_command(name="shutdown")  # type: ignore[untyped-decorator]
def _shut_down(_state: object, **_: object) -> dict[str, str]:
    """Replace Celery's `shutdown` command, which would not hand sessions over or keep to the grace period."""
    os.kill(os.getpid(), signal.SIGTERM)
    return {"ok": "shutting down"}


def _make_queue(name: str) -> Any:
    # The Lua scripts push straight onto the queue's list, so no binding has to be declared.
    return Queue(name, routing_key=name, no_declare=True)
