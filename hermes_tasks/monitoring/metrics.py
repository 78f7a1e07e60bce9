"""A worker's Prometheus metrics. No label contains text that a model wrote."""

import threading
from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hermes_tasks.catalog.tool import Tool
from hermes_tasks.model.errors import HermesTasksError
from hermes_tasks.model.result import Result
from hermes_tasks.monitoring.observer import CallObserver
from hermes_tasks.monitoring.worker_view import WorkerView
from hermes_tasks.store import metrics
from hermes_tasks.store.connection import Store
from hermes_tasks.store.workers import StoreStatus
from hermes_tasks.tools.context import ToolContext

MAX_DEFERRED_TOOL_LABELS = 100
"""How many deferred tools get their own label. A catalog can have thousands, and each label adds series."""
BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 180, 600)
REPLY_TIMEOUT = 2
SOURCE_STATES = ("up", "starting", "idle", "down", "disabled")
STORE_STATES = ("up", "slow", "full", "down")
_PREFIX = "hermes_tasks_"
Labels = TypeVar("Labels", bound=tuple[str, ...])


class CallMetrics(CallObserver):
    """The counters and histograms that are updated as calls start and end."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, labels: str) -> Counter:
            return Counter(_PREFIX + name, text, labels.split(), registry=registry)

        def histogram(name: str, text: str, labels: str) -> Histogram:
            return Histogram(_PREFIX + name, text, labels.split(), registry=registry, buckets=BUCKETS)

        labels = "tool profile backend"
        self._waits = histogram("queue_wait_seconds", "From a call's submission to its start.", labels)
        self._durations = histogram("call_duration_seconds", "From a call's start to its end.", labels)
        self._calls = counter("calls_total", "Calls that have ended here.", f"{labels} nested status code")
        self._answers = counter("approvals_total", "Calls that needed approval.", "profile answer")
        self._answer_waits = histogram("approval_wait_seconds", "How long an answer took.", "profile")
        self._labelled_tools: set[tuple[str, str]] = set()
        self._lock = threading.Lock()

    def started(self, context: ToolContext, tool: Tool[ToolContext] | None, waited_seconds: float) -> None:
        self._waits.labels(*self._labels(context, tool)).observe(waited_seconds)

    def answered(self, context: ToolContext, choice: str, waited_seconds: float) -> None:
        self._answers.labels(context.profile_name, choice).inc()
        if choice != "granted":
            self._answer_waits.labels(context.profile_name).observe(waited_seconds)

    def ended(
        self, context: ToolContext, tool: Tool[ToolContext] | None, result: Result, seconds: float
    ) -> None:
        labels, code = self._labels(context, tool), result.error.code if result.error else ""
        self._durations.labels(*labels).observe(seconds)
        self._calls.labels(*labels, str(context.nested).lower(), result.status, code).inc()

    def _labels(self, context: ToolContext, tool: Tool[ToolContext] | None) -> tuple[str, str, str]:
        name = "(unknown)" if tool is None else self._tool_label(context.profile_name, tool)
        return name, context.profile_name, context.profile.terminal.backend

    def _tool_label(self, profile: str, tool: Tool[ToolContext]) -> str:
        """Return the tool's name, or its toolset's once too many deferred tools have a label."""
        if not tool.is_deferred:
            return tool.name
        with self._lock:
            if len(self._labelled_tools) < MAX_DEFERRED_TOOL_LABELS:
                self._labelled_tools.add((profile, tool.name))
            return tool.name if (profile, tool.name) in self._labelled_tools else f"({tool.origin.toolset})"


class StateMetrics(Collector):
    """The gauges of the worker's and the broker's current state, which are read at each scrape."""

    def __init__(self, worker: WorkerView) -> None:
        self._worker = worker
        # A separate connection, so that scrapes and calls do not wait for each other.
        self._store = Store(worker.address, connections=1, reply_timeout=REPLY_TIMEOUT)

    def collect(self) -> Iterator[Metric]:
        worker_config = self._worker.get_config()
        backends = {name: it.profile.terminal.backend for name, it in worker_config.served.items()}
        yield _gauge("concurrency", "Calls in hand at which it is full.", "", {(): worker_config.concurrency})
        yield from self._worker_metrics(backends)
        yield from _store_metrics(self._worker.get_store_status())
        try:
            broker = metrics.read(self._store, self._worker.queue, backends, worker_config.others)
        except HermesTasksError:
            broker = None
        yield _gauge("broker_up", "Whether Redis answered this scrape.", "", {(): broker is not None})
        if broker is not None:
            yield from _broker_metrics(broker)

    def _worker_metrics(self, backends: Mapping[str, str]) -> Iterator[Metric]:
        worker = self._worker
        yield _gauge(
            "calls_running", "Top-level calls that run here.", "", {(): worker.count_running_calls()}
        )
        held = Tally(worker.list_environments())
        counts = {**dict.fromkeys(backends.items(), 0), **held}
        yield _gauge("environments", "Environments that it holds.", "profile backend", counts)
        sources = {(it["profile"], it["toolset"]): it for it in worker.list_tool_sources()}
        states = {
            (*key, state): it["state"] == state for key, it in sources.items() for state in SOURCE_STATES
        }
        yield _gauge("tool_source_state", "1 for a source's state.", "profile toolset state", states)
        tools = {key: it["tools"] for key, it in sources.items()}
        yield _gauge("tool_source_tools", "Tools that a source has listed.", "profile toolset", tools)


def _store_metrics(status: StoreStatus) -> Iterator[Metric]:
    states = {(state,): status.state == state for state in STORE_STATES}
    yield _gauge("store_state", "1 for the state of the worker's store.", "state", states)
    yield CounterMetricFamily(f"{_PREFIX}saves", "Automatic saves that succeeded.", status.saves)
    yield CounterMetricFamily(f"{_PREFIX}save_failures", "Automatic saves that failed.", status.failures)
    yield _gauge("unsaved_workspaces", "Sessions with changes that may be unsaved.", "", {(): status.unsaved})
    oldest = {(): status.oldest_unsaved_seconds}
    yield _gauge("oldest_unsaved_seconds", "How long the oldest of those has waited.", "", oldest)


def _broker_metrics(broker: metrics.BrokerMetrics) -> Iterator[Metric]:
    yield _gauge("own_queue_depth", "Messages in this worker's own queue.", "", {(): broker.own_queue})
    yield _gauge("queue_depth", "Messages in a profile's shared queue.", "profile backend", broker.queues)
    yield _gauge("calls_held_back", "Calls that wait behind a limit.", "profile", broker.held_back)
    yield _gauge("approvals_open", "Requests that wait for an answer.", "profile", broker.approvals)
    yield _gauge("broker_memory_ratio", "Redis's share of its maxmemory.", "", {(): broker.memory_ratio})
    yield _gauge("beat_age_seconds", "Since beat last sent it a sweep.", "", {(): broker.beat_age_seconds})
    damaged, age = len(broker.pruning.report.damaged), broker.pruning.age_seconds
    yield _gauge("store_damaged_objects", "Needed objects that are damaged or missing.", "", {(): damaged})
    yield _gauge("store_pruning_age_seconds", "Since the worker's store was last pruned.", "", {(): age})
    text = "Calls that the fleet failed, whether or not a worker saw them."
    failures = CounterMetricFamily(f"{_PREFIX}fleet_failures", text, labels=["profile", "code"])
    for labels, count in broker.failures.items():
        failures.add_metric(labels, count)
    yield failures


def _gauge(name: str, text: str, labels: str, values: Mapping[Labels, float]) -> Metric:
    """Build a gauge from space-separated label names, and a value for each tuple of label values."""
    family = GaugeMetricFamily(_PREFIX + name, text, labels=labels.split())
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family


def create_registry(worker: WorkerView) -> CollectorRegistry:
    """Return a registry with the process's metrics and the worker's gauges."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(StateMetrics(worker))
    return registry
