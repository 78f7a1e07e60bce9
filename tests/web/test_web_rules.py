"""The rules for addresses and domains, and the cache's bounds. Nothing here opens a connection."""

import asyncio
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.config.profiles import Profile
from hermes_tasks.config.security import Security
from hermes_tasks.masking.masker import NO_MASK
from hermes_tasks.model.result import CallFailedError
from hermes_tasks.tools.web import addresses, domains, event_loop, pages
from hermes_tasks.tools.web.cache import Cache

PUBLIC = "93.184.216.34 172.32.0.1 2606:4700::1 ::ffff:93.184.216.34 64:ff9b::5db8:d822 2002:5db8:d822::"
PRIVATE = """127.0.0.1 0.0.0.0 0.1.2.3 10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 192.0.0.192 198.18.0.1
240.0.0.1 255.255.255.255 :: ::1 fc00::1 fec0::1 2001:db8::1 ::ffff:10.0.0.1 ::ffff:0:a00:1 ::10.0.0.1
64:ff9b::a00:1 64:ff9b:1::a00:1 2002:a00:1:: 2001:0:5db8:d822::f5ff:fffe"""
NEVER = """169.254.169.254 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe 100.100.100.200 168.63.129.16
fd00:ec2::254 fe80::1 fe80::1%1 224.0.0.1 ff02::1"""


@pytest.mark.parametrize(
    ("group", "verdicts"),
    [(PUBLIC, [True, True]), (PRIVATE, [False, True]), (NEVER, [False, False])],
    ids=["public", "private", "never"],
)
def test_addresses(group, verdicts):
    for address in group.split():
        assert [addresses.is_allowed(address, allow_private=it) for it in (False, True)] == verdicts, address


def passes(host, **security):
    with suppress(CallFailedError):
        domains.check(domains.parse(f"http://{host}/"), Security.model_validate(security))
        return True
    return False


@pytest.mark.parametrize(
    ("rule", "covered", "others"),
    [
        ("a.test", "a.test A.Test. b.a.test:81 b.test@a.test a。test", "ba.test a.test.b a.test@b.test"),
        ("*.a.test", "b.a.test c.b.a.test", "a.test"),
        ("HTTPS://A.test:8443/path", "a.test", "path"),
        ("Bücher.test", "bücher.test xn--bcher-kva.test", "bucher.test"),
        ("xn--fa-hia.test", "faß.test", "fass.test"),
        ("192.0.2.1", "192.0.2.1 3221225985 0xc0.0.513 [::ffff:c000:201]", "192.0.2.10"),
        ("2001:DB8:0::1", "[2001:db8::0:1]", "[2001:db8::2]"),
    ],
)
def test_a_rule_covers_its_domain_however_that_is_spelled(rule, covered, others):
    for host in f"{covered} {others}".split():
        is_covered = host in covered.split()
        assert passes(host, website_allowlist=[rule]) == is_covered, host
        assert passes(host, website_blocklist={"domains": [rule]}) != is_covered, host


def test_the_domain_lists_err_on_the_side_of_refusing():
    assert not passes("a.test", website_blocklist={"domains": "www.a.test"})
    assert not passes("a.test", website_allowlist="www.a.test")
    assert not passes("a.test", website_allowlist=[])
    assert passes("a.test", website_blocklist={"domains": "a.test", "enabled": False})


@given(st.lists(st.sampled_from([*"a1.:/@[]%#?\\ \0é。-", "xn--", "::1", "99999", "0x"])).map("".join))
def test_any_text_is_a_url_or_is_refused(text):
    with suppress(CallFailedError):
        url = pages.validate_url(f"http://{text}", NO_MASK)
        domains.check(url, Security())
        assert httpx.Request("GET", url).headers["Host"]


@pytest.fixture
def network(monkeypatch):
    """Replace the DNS resolver and the HTTP transport. A name can resolve differently on each lookup."""
    network = SimpleNamespace(names={}, replies={}, sent=[])

    def resolve(host, *_, **__):
        return [(0, 0, 0, "", (it, 0)) for it in network.names[host.decode()].pop(0)]

    async def send(_, request):
        network.sent.append((request.url.host, request.headers["Host"], request.extensions["sni_hostname"]))
        if request.url.host not in network.replies:
            raise httpx.ConnectError("refused")
        status, headers = network.replies[request.url.host]
        return httpx.Response(status, headers=headers, stream=httpx.ByteStream(b"text"))

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", send)
    return network


def fetch(url, cancel_scope=None):
    cancel_scope = cancel_scope or CancelScope()
    return event_loop.run(pages.fetch(httpx.URL(url), Profile(), cancel_scope), cancel_scope).content.text()


def test_the_addresses_that_were_checked_are_the_ones_that_are_tried(network):
    network.names = {"a.test": [["2606:4700::1", "93.184.216.34"], ["10.0.0.1"]]}
    network.replies = {"93.184.216.34": (200, {})}
    assert fetch("https://a.test:8443/") == "text"
    assert network.sent == [(it, "a.test:8443", "a.test") for it in ("2606:4700::1", "93.184.216.34")]


@pytest.mark.parametrize("reply", [(302, {"Location": "/again"}), (503, {})], ids=["redirect", "retry"])
def test_a_name_that_turns_private_is_refused_the_next_time(network, reply):
    network.names = {"a.test": [["93.184.216.34"], ["93.184.216.34", "10.0.0.1"]]}
    network.replies = {"93.184.216.34": reply}
    with pytest.raises(CallFailedError, match="private"):
        fetch("https://a.test/")
    assert len(network.sent) == 1


def test_a_cancel_does_not_wait_for_the_resolver(network, monkeypatch):
    cancel_scope, released = CancelScope(), threading.Event()
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda *_, **__: (cancel_scope.cancel("requested"), released.wait())
    )
    try:
        with pytest.raises(CallFailedError, match="cancelled"):
            fetch("https://a.test/", cancel_scope)
    finally:
        released.set()


def test_the_cache_is_bounded_and_follows_the_settings():
    async def check():
        async def get(subject, value, **profile):
            call = SimpleNamespace(profile_name="default", profile=Profile.model_validate(profile))
            return await cache.get(call, subject, lambda: asyncio.sleep(0, value))

        cache = Cache()
        assert [await get("a", it, web={"api_key": it[0]}) for it in ("1", "1+", "2")] == ["1", "1", "2"]
        assert [await get("a", it, security={"allow_private_urls": it}) for it in "10"] == ["1", "0"]
        for count, value in ((300, "x"), (3, "x" * 6_000_000)):
            for number in range(count):
                await get(f"{count}.{number}", value)
            assert await get(f"{count}.{count - 1}", "anew") == value
            assert await get(f"{count}.0", "anew") == "anew"

    asyncio.run(check())


def test_an_idle_worker_loads_neither_library():
    code = "import sys, hermes_tasks.worker.service; print(*{'httpx', 'trafilatura'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
