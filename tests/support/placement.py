"""Shorthands for tests of where a session's files are."""

import json

from support.sessions import Tools, outcome_of
from support.waiting import eventually


def two_workers(fleet, **options):
    """Start the workers `one` and `two`, each with a state folder of its own."""
    started = {name: fleet.start_worker(name, state=name, **options) for name in ("one", "two")}
    return {name: worker.ready() for name, worker in started.items()}


def other_than(name):
    return {"one": "two", "two": "one"}[name]


def visit(client, name, command, **options):
    """Open a session, run a command and close the session, as a gateway does on each run."""
    session = client.session(name, **options)
    result = Tools(session).terminal(command=command)
    session.close()
    assert result.status == "ok", result
    return result


def outcome_after_a_long_wait(fleet, session):
    """Return a call's outcome after a wait of a minute, which is simulated by editing times in Redis."""
    call, redis = session.submit("terminal", {"command": "touch ran"}), fleet.redis.admin
    record = f"hermes:call:{call.id}"

    def has_ended():
        for key in fleet.keys("awaited:place:*"):
            redis.delete(key)
        if redis.hget(record, "parked"):
            redis.hincrby(record, "parked", -60_000)
        redis.hset("hermes:pulse", "since", 0)
        return redis.hget(record, "status")

    eventually(has_ended, "the call to end")
    return outcome_of(call)


def stranded(fleet):
    rows = json.loads(fleet.command("status", "--json").stdout)["stranded"]
    return [(row["session"], row["profile"], row["worker"]) for row in rows]
