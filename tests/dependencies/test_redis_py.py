"""What hermes_tasks assumes about private or undocumented parts of redis-py.

Each test checks one assumption against a real Redis. If one fails after an upgrade, its message names the
file to adapt.
"""

import socket
import threading
import tracemalloc
from contextlib import closing
from functools import partial
from queue import LifoQueue
from types import SimpleNamespace

import pytest
import redis
from redis.client import NEVER_DECODE
from redis.connection import parse_url
from redis.exceptions import (
    ClusterDownError,
    NoPermissionError,
    NoScriptError,
    OutOfMemoryError,
    TryAgainError,
)

from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.errors import BrokerUnavailableError, ConfigError
from hermes_tasks.store import connection_pool, subscription
from hermes_tasks.store.connection import Store
from hermes_tasks.store.records import read_large_field
from support.brokers import Redis
from support.dependencies import assumed_by
from support.machine import open_folder
from support.waiting import TIMEOUT, eventually


@pytest.fixture(scope="module")
def server():
    with open_folder() as folder:
        server = Redis(folder / "redis", options=["--appendonly", "no"])
        yield server
        server.stop()


@pytest.fixture
def store(server):
    with closing(Store(BrokerAddress.parse(server.url, "hermes"), 1, TIMEOUT)) as store:
        yield store


def test_a_blocking_pool_waits_in_the_get_of_its_queue_class(server):
    waits = []

    class Queue(LifoQueue):
        def __init__(self, marker, size):
            super().__init__(size)

        def get(self, block=True, timeout=None):
            waits.append((block, timeout))
            return super().get(block=False)

    with assumed_by("store/connection_pool.py"):
        options = {"max_connections": 1, "timeout": 7, "queue_class": partial(Queue, "marker"), "protocol": 2}
        pool = redis.BlockingConnectionPool.from_url(server.url, **options)
        connection = pool.get_connection()
        with pytest.raises(redis.ConnectionError):
            pool.get_connection()
        pool.release(connection)
        assert pool.get_connection() is connection
        assert waits == [(True, 7)] * 3
        pool.disconnect()


def test_a_pools_options_can_be_checked_without_connecting(server):
    with assumed_by("store/connection_pool.py"), pytest.raises(ConfigError, match="no_such_option"):
        Store(BrokerAddress.parse(f"{server.url}?no_such_option=1", "hermes"))


def test_a_sentinel_pool_can_block_and_drops_idle_connections_to_an_old_master(server, monkeypatch):
    monkeypatch.setattr(connection_pool._MasterPool, "_poll_sentinel", lambda _: None)
    master = ["127.0.0.1", server.port]
    sentinel = SimpleNamespace(discover_master=lambda _: tuple(master))
    options = {"username": "hermes", "password": server.password, "protocol": 2}
    with assumed_by("store/connection_pool.py"):
        pool = connection_pool._MasterPool("hermes", sentinel, max_connections=1, timeout=0.01, **options)
        assert isinstance(pool.pool, LifoQueue)
        connection = pool.get_connection()
        with pytest.raises(redis.ConnectionError, match="No connection available"):
            pool.get_connection()
        connection.send_command("CLIENT", "ID")
        client_id = connection.read_response()
        pool.release(connection)
        pool.get_master_address()
        assert server.admin.client_list(client_id=[client_id])
        master[1] = 0  # nothing connects to it
        pool.get_master_address()
        eventually(lambda: not server.admin.client_list(client_id=[client_id]), "the connection to close")


def test_parse_url_returns_connection_options():
    with assumed_by("store/connection_pool.py", "broker/app.py", "broker/messages.py"):
        plain = parse_url("redis://user:p%40ss@127.0.0.1:1/3")
        assert plain == {"username": "user", "password": "p@ss", "host": "127.0.0.1", "port": 1, "db": 3}
        secure = parse_url("rediss://127.0.0.1?ssl_ca_certs=/ca")
        assert (secure["connection_class"], secure["ssl_ca_certs"]) == (redis.SSLConnection, "/ca")
        assert "db" not in secure
        local = parse_url("unix:///r.sock?db=2")
        assert (local["path"], local["db"]) == ("/r.sock", 2)


def test_a_connection_sends_one_command_and_reads_its_reply_with_or_without_decoding(store):
    with assumed_by("store/connection.py"):
        connection = store._pool.get_connection()
        for disable_decoding, expected in [(False, ["é", 1, None]), (True, ["é".encode(), 1, None])]:
            connection.send_command("EVAL", "return {ARGV[1], 1, false}", 0, "é")
            assert connection.read_response(disable_decoding=disable_decoding) == expected
        connection.send_command("EVALSHA", "0" * 40, 0)
        with pytest.raises(NoScriptError):
            connection.read_response()
        connection.send_command("ECHO", "an error reply leaves the connection usable")
        assert connection.read_response().endswith("usable")
        store._pool.release(connection)


def test_a_command_whose_connection_breaks_is_not_sent_again(server, store):
    def break_connection():
        eventually(lambda: server.admin.info("clients")["blocked_clients"], "the command to block")
        server.admin.client_kill_filter(user="hermes")
        server.admin.lpush("hermes:list", "only a second attempt gets this")

    thread = threading.Thread(target=break_connection)
    thread.start()
    with (
        assumed_by("store/connection_pool.py"),
        pytest.raises(BrokerUnavailableError),
        store.commands() as client,
    ):
        client.blpop("hermes:list", TIMEOUT)
    thread.join()


@pytest.mark.parametrize(
    ("code", "error_class"),
    [
        ("OOM", OutOfMemoryError),
        ("NOPERM", NoPermissionError),
        ("READONLY", redis.ReadOnlyError),
        ("LOADING", redis.ConnectionError),
        ("TRYAGAIN", TryAgainError),
        ("CLUSTERDOWN", ClusterDownError),
        ("MASTERDOWN", ClusterDownError),
    ],
)
def test_some_error_codes_become_classes(server, code, error_class):
    with assumed_by("store/connection.py", "embedded/persistence.py"), pytest.raises(error_class):
        server.admin.eval(f"return redis.error_reply('{code} for now')", 0)


@pytest.mark.parametrize("code", ["MISCONF", "NOREPLICAS", "BUSY", "WRONGTYPE", "NEWER", "UNSUITABLE", "ERR"])
def test_other_error_codes_stay_at_the_start_of_the_message_except_for_err(server, code):
    with assumed_by("store/connection.py"):
        with pytest.raises(redis.ResponseError) as raised:
            server.admin.eval(f"return redis.error_reply('{code} for now')", 0)
        assert str(raised.value) == f"{code} for now".removeprefix("ERR ")


def test_a_pipeline_returns_an_error_with_its_message_unchanged(server):
    with assumed_by("store/records.py"):
        pipeline = server.admin.pipeline(transaction=False).set("text", 1).hmget("text", ["field"])
        assert str(pipeline.execute(raise_on_error=False)[1]).startswith("WRONGTYPE")


def test_never_decode_returns_bytes_from_a_decoding_client(server):
    server.admin.set("binary", b"\xff")
    with assumed_by("store/records.py", "store/processes.py"):
        assert server.admin.execute_command("MGET", "binary", "none", **{NEVER_DECODE: True}) == [
            b"\xff",
            None,
        ]


def test_a_connection_keeps_no_copy_of_a_large_reply_after_the_next_reply(server, store):
    size = 4 * 2**20
    server.admin.hset("hermes:large", "field", b"x" * size)
    store.ping()
    tracemalloc.start()
    try:
        with assumed_by("store/records.py"):
            assert len(read_large_field(store, "hermes:large", "field")) == size
            assert tracemalloc.get_traced_memory()[0] < size / 4
    finally:
        tracemalloc.stop()


def test_shutting_down_a_subscriptions_socket_ends_its_read(store, monkeypatch):
    monkeypatch.setattr(subscription, "PING_INTERVAL", 10 * TIMEOUT)
    is_subscribed = threading.Event()
    listener = subscription.Subscription(store, ["hermes:channel"], print, is_subscribed.set)
    assert is_subscribed.wait(TIMEOUT)
    with assumed_by("store/subscription.py"):
        assert isinstance(listener._pubsub.connection._sock, socket.socket)
        listener.close()
        eventually(lambda: not listener._thread.is_alive(), "the reading thread to end")
