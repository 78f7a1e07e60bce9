"""Shorthands for tests of where a session's files are."""

import json

from support.sessions import Tools, outcome_of
from support.waiting import eventually


def two_workers(fleet, **options):
    """They share no disk. Each has the state folder of its name."""
    started = {name: fleet.start_worker(name, state=name, **options) for name in ("one", "two")}
    return {name: worker.ready() for name, worker in started.items()}


def other_than(name):
    return {"one": "two", "two": "one"}[name]


def visit(client, name, command, **options):
    """Opens a session, runs a command and closes it, as a gateway does at each of its runs."""
    session = client.session(name, **options)
    result = Tools(session).terminal(command=command)
    session.close()
    assert result.status == "ok", result
    return result


def outcome_after_a_long_wait(fleet, session):
    """How a call ends once it has waited for a minute, with Redis steady throughout."""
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
