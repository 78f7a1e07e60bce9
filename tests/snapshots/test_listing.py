"""Labels, `create=False` and listings through both clients and the command line. They need no worker."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

from hermes_tasks import AsyncClient, Client, ConfigError, SessionInfo, UnknownSessionError
from hermes_tasks.store import summaries


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("user=u17", "must be a mapping"),
        ({"user": 17}, "'user' must be a str, not int"),
        ({"user": None}, "must be a str"),
        ({"user": "x" * 257}, "at most 256"),
        ({"user": "\udc80"}, "UTF-8"),
        ({"user": "\0"}, "NUL"),
        *(({name: "x"}, "label name") for name in ("", "a=b", "x" * 129, 1)),
        (dict.fromkeys(map(str, range(33)), ""), "at most 32"),
    ],
)
def test_a_wrong_filter_is_refused_before_anything_is_read(labels, message, tmp_path):
    with Client(f"unix://{tmp_path}/none.sock") as client, pytest.raises(ConfigError, match=message):
        client.sessions(labels=labels)


def test_both_clients_and_the_command_list_the_same_sessions(fleet, monkeypatch):
    monkeypatch.setattr(summaries, "PAGE_SIZE", 2)
    client = fleet.client(fleet.redis.url_of("gateway"))
    odd_id, largest = "\x1b[2J\udc80" + "x" * 300, {f"{n:0128}": "é" * 256 for n in range(32)}

    async def open_and_list():
        async with AsyncClient(fleet.redis.url_of("gateway")) as other:
            with pytest.raises(UnknownSessionError):
                await other.session("a", labels={"user": "a=b"}, create=False)
            assert fleet.keys("session*", "summar*", "index*") == []
            for name in ("a", "b", odd_id):
                await (await other.session(name, labels={"user": "a=b"})).close()
            await other.session("a", profile="other", labels=largest)
            return [it async for it in other.sessions(profile="default", labels={"user": "a=b"})]

    listed = asyncio.run(open_and_list())
    assert [(type(it), it.id) for it in listed] == [(SessionInfo, it) for it in (odd_id, "b", "a")]
    assert abs(listed[0].last_used - datetime.now(UTC)) < timedelta(minutes=5)
    with pytest.raises(ConfigError):
        client.session("a", labels={"user": 17})
    with pytest.raises(ConfigError):
        client.sessions(profile="")
    newest, *others = client.sessions()
    assert (newest.labels, others) == (largest, listed)

    printed = json.loads(fleet.command("sessions", "--json", "--label", "user=a=b").stdout)
    assert [it["id"] for it in printed] == [it.id for it in listed]
    assert SessionInfo.model_validate(printed[1]) == listed[1]
    table = fleet.command("sessions").stdout
    assert (len(table.splitlines()), "\x1b" in table) == (5, False)
    refused = fleet.command("sessions", "--label", "user")
    assert (refused.returncode, "user=u17" in refused.stderr) == (2, True)

    for info in client.sessions():
        client.session(info.id, profile=info.profile, create=False).delete()
    assert fleet.keys("session*", "summar*", "index*") == []
