"""A guest is disconnected for a late reply to a cancel only if the delay is its own."""

import json
import socket

import pytest

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.environments import guest_connection


@pytest.fixture
def overdue(timings):
    """Yield a connection, a channel and the messages of a cancelled request that is overdue."""
    timings(guest_stop_timeout=-1)
    ours, theirs = socket.socketpair()
    cancel_scope = CancelScope()
    cancel_scope.cancel("requested")
    connection = guest_connection.GuestConnection(ours)
    with theirs, connection.channel() as channel:
        yield connection, channel, channel.messages(cancel_scope)
    connection.close()


def arrive(channel, number):
    channel.inbox.add(json.dumps({"number": number}).encode(), is_last=True)


def test_an_answer_that_waits_behind_output_is_still_read(overdue):
    connection, channel, messages = overdue
    for number in range(3):
        arrive(channel, number)
    assert ([next(messages)["number"] for _ in range(3)], connection.fault) == ([0, 1, 2], None)


def test_a_guest_that_keeps_sending_gains_no_time(overdue):
    connection, channel, messages = overdue
    arrive(channel, 0)
    next(messages)
    arrive(channel, 1)
    with pytest.raises(guest_connection.GuestDisconnectedError):
        next(messages)
    assert connection.fault == "did not stop when told to"
