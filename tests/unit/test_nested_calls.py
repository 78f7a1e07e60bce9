"""How programs' nested calls share the worker's threads."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import make_dataclass
from queue import SimpleQueue

from hermes_tasks.codemode import nested
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.environments.executions import CallExecutions
from hermes_tasks.model.result import Result
from hermes_tasks.tools.nested_tracker import NestedCallTracker
from support.waiting import TIMEOUT

Parent = make_dataclass(
    "Parent", ["id", "gate", "executions", "nested_calls", "made_by", "cancel_scope", "suspension", "notices"]
)


def test_only_one_program_at_a_time_competes_with_the_consumer_for_the_executors_lock(monkeypatch):
    submitting, counts = [], []

    class Executor(ThreadPoolExecutor):
        def submit(self, work):
            submitting.append(self)
            time.sleep(0.01)
            counts.append(len(submitting))
            submitting.remove(self)
            return super().submit(work)

    def run_program(_):
        history, results = (CallExecutions(), NestedCallTracker()), SimpleQueue()
        parent = Parent("call", lambda *_: Result(status="ok"), *history, None, None, None, [])
        with nested.NestedCalls(parent, CancelScope(), "python", 1) as calls:
            calls.start("terminal", Payload(b"{}"), results.put)
            return results.get(timeout=TIMEOUT).status

    monkeypatch.setattr(nested, "ThreadPoolExecutor", Executor)
    with ThreadPoolExecutor(20) as programs:
        assert list(programs.map(run_program, range(20))) == ["ok"] * 20
    assert counts == [1] * 20
