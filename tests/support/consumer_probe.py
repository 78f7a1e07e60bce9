"""Runs a `TaskConsumer` without the rest of a worker, and prints what Celery and kombu do, a line each.

It is a program because a process can have only one Celery worker. Its argument is the broker's URL.
"""

import logging
import signal
import socket
import sys
import threading
import time

from celery.bootsteps import RUN

from hermes_tasks.broker.consumer import TaskConsumer
from hermes_tasks.broker.revokes import on_task_revoked
from hermes_tasks.model.address import BrokerAddress

OWN_QUEUE, CLOSED_QUEUE, LATE_QUEUE = "hermes.worker.probe", "hermes.closed.local", "hermes.late.local"


def report(*words):
    sys.stdout.write(" ".join(map(str, words)) + "\n")
    sys.stdout.flush()


class ReportingPolicy:
    def acquire(self, profile):
        report("acquired", profile)

    def release(self, profile):
        report("released", profile)

    def queues_to_read(self):
        return {OWN_QUEUE, LATE_QUEUE}


def main():
    revoked = {}

    def run_call(call_id):
        """The id's first word is the status to return. A call named `blocked` runs until it is revoked."""
        status = call_id.partition("-")[0]
        report("ran", call_id)
        if status == "blocked":
            revoked.setdefault(call_id, threading.Event()).wait(60)
        if call_id.endswith("outlasting"):
            while consumer._controller.blueprint.state == RUN:
                time.sleep(0.01)
            report("default timeout", socket.getdefaulttimeout())
        return status

    def on_revoked(call_id):
        report("revoked", call_id)
        revoked.setdefault(call_id, threading.Event()).set()
        return call_id.endswith("orphan")

    def on_ready():
        consumer.add_queues([OWN_QUEUE, LATE_QUEUE])
        report("is ready")

    def on_signal(*_):
        report("stopping before", consumer.is_stopping)
        consumer.request_stop()
        report("stopping after", consumer.is_stopping)
        threading.Thread(target=consumer.wake).start()

    logging.basicConfig(level=logging.WARNING)
    on_task_revoked(on_revoked)
    consumer = TaskConsumer(
        BrokerAddress.parse(sys.argv[1], "hermes"),
        "probe",
        [OWN_QUEUE, CLOSED_QUEUE],
        ReportingPolicy(),
        run_call=run_call,
        sweep=lambda: report("swept"),
        on_ready=on_ready,
        sends_task_events=True,
    )
    signal.signal(signal.SIGTERM, on_signal)
    sys.exit(consumer.run())


if __name__ == "__main__":
    main()
