"""What `doctor` says of workers that could not take over each other's sessions."""

import pytest

from hermes_tasks.monitoring.doctor.stores import check_workers


@pytest.mark.parametrize(
    ("first", "second", "warning"),
    [
        (("here", "own"), ("here", "own"), None),
        (("here", "shared"), ("there", "shared"), None),
        (("here", "own"), ("there", "other"), "share neither a disk nor a store: a, b"),
        (("here", "shared"), ("there", "own"), "share neither a disk nor a store: a, b"),
        (("daemon", "own"), ("daemon", "other"), "with different stores: a, b"),
    ],
)
def test_workers_need_a_disk_or_a_store_in_common(broker, first, second, warning):
    for name, (place, store_id) in {"a": first, "b": second}.items():
        broker.worker(name, place, store_id=store_id).heartbeat()
    found = [(it.status, warning in it.message) for it in check_workers(broker.store)]
    assert found == ([("warning", True)] if warning else [])
