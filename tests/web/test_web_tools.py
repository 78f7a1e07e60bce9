"""`web_search` and `web_extract`, through a real worker, against servers on loopback."""

import gzip
import json
import ssl
import subprocess
import threading
import time
from contextlib import closing
from email.utils import formatdate
from itertools import repeat
from pathlib import Path
from types import SimpleNamespace

import jsonschema_rs
import pytest

from hermes_tasks.tools.web.extract import WEB_EXTRACT
from hermes_tasks.tools.web.search import WEB_SEARCH
from support.child_jobs import child_jobs, peak_megabytes
from support.machine import need, open_folder
from support.masks import untagged
from support.services import Fleet
from support.sessions import Tools, outcome_of
from support.waiting import TIMEOUT, eventually
from support.web import Routes, drip, http_server, in_turn, redirect, typed

BRAVE_KEY, TAVILY_KEY, SECRET = "brave-0123456789", "tavily-0123456789", "my_own_s3cret_value"
PROSE = "Tides rise and fall twice a day, because the Moon pulls on the near side of the Earth. " * 4
ARTICLE = f"""<!doctype html><html><head><title>On\n tides</title><script>track()</script></head><body>
<nav><a href="/">Home</a><a href="/shop">Shop</a></nav><article><h1>Tides</h1><p>{PROSE}</p><h2>Kinds</h2>
<p>Read about <a href="/neap">neap tides</a>, which are <b>weak</b>. {PROSE}</p>
<ul><li>Spring</li><li>Neap</li></ul></article><footer>All rights reserved</footer></body></html>"""
# Converting it takes over 10 s of CPU.
HOSTILE = "<html><body><table>" + "<tr><td><p><a href='/x'><b>x</b></a></p></td></tr>" * 90_000


def profiles(url, env_file):
    def profile(security=None, **web):
        return {
            "web": web,
            "security": {"allow_private_urls": True, "secret_variables": ["MINE"], **(security or {})},
        }

    searxng = {"backend": "searxng", "base_url": f"{url}/searxng"}
    lists = {
        "website_blocklist": {"domains": ["localhost", "ads.docs.test"]},
        "website_allowlist": ["127.0.0.1", "localhost", "docs.test"],
    }
    return {
        "default": profile(**searxng),
        "twin": profile(**searxng),
        "public": profile({"allow_private_urls": False}, **searxng),
        "listed": profile(lists, **searxng),
        "tight": profile(**searxng, timeout=0.7, max_bytes=100_000),
        "hasty": profile(timeout=1),
        "forgetful": profile(cache_seconds=0.2),
        "brave": profile({"redact_secrets": False}, backend="brave", base_url=url, api_key=BRAVE_KEY),
        "tavily": {"env_file": str(env_file), "terminal": {"env_passthrough": ["TAVILY_API_KEY"]}},
    }


@pytest.fixture(scope="module")
def world():
    routes = Routes()
    with open_folder() as folder, closing(Fleet(folder)) as fleet, http_server(routes) as server:
        key, certificate, env_file = folder / "key.pem", folder / "certificate.pem", folder / "tavily.env"
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
        request += f" -addext subjectAltName=DNS:localhost -keyout {key} -out {certificate}"
        subprocess.run([need("openssl"), *request.split()], check=True, capture_output=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, key)
        env_file.write_text(f"TAVILY_API_KEY={TAVILY_KEY}\nTAVILY_BASE_URL={server.url}/tavily/\n")
        env = {"SSL_CERT_FILE": str(certificate), "MINE": SECRET}
        worker = fleet.worker(profiles=profiles(server.url, env_file), env=env)
        yield SimpleNamespace(
            fleet=fleet, client=fleet.client(), worker=worker, routes=routes, server=server, tls=tls
        )


@pytest.fixture
def web(world, request):
    return Web(world, request.node.name)


class Web:
    """Each test has paths and a query of its own, so that it finds nothing in the cache."""

    count = 0

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.seen = world.server.seen
        self.seen.clear()

    def page(self, reply):
        Web.count += 1
        self.world.routes[f"/{Web.count}"] = reply
        return f"{self.world.server.url}/{Web.count}"

    def session(self, profile="default"):
        return self.world.client.session(self.name, profile=profile)

    def extract(self, *urls, profile="default", **arguments):
        result = Tools(self.session(profile)).web_extract(urls=list(urls), **arguments)
        assert result.status == "ok", result
        jsonschema_rs.validate(WEB_EXTRACT.returns, result.value)
        self.notices = result.notices
        return result.value["results"]

    def contents(self, *urls, **options):
        return [it["error"] or it["content"] for it in self.extract(*urls, **options)]

    def search(self, reply, profile="default", **arguments):
        for path in ("/searxng/search", "/res/v1/web/search", "/tavily/search"):
            self.world.routes[path] = reply
        result = Tools(self.session(profile)).web_search(**{"query": self.name, **arguments})
        if result.status == "ok":
            jsonschema_rs.validate(WEB_SEARCH.returns, result.value)
        return result

    def converters(self):
        return child_jobs(self.world.worker)


def found(*urls):
    return {"results": [{"title": "T", "url": url, "content": "C"} for url in urls]}


def by_name(url):
    return url.replace("127.0.0.1", "localhost")


def test_a_page_comes_as_markdown_without_an_environment_or_a_parser_in_the_worker(web, world):
    url = web.page(redirect(web.page(typed(ARTICLE, "text/html"))))
    before = world.fleet.site.environments(world.fleet)
    [entry] = web.extract(url)
    assert (entry["url"], entry["title"], entry["error"]) == (url, "On tides", None)
    for part in ("## Kinds", f"[neap tides]({world.server.url}/neap)", "**weak**", "- Spring"):
        assert part in entry["content"]
    assert not any(part in entry["content"] for part in ("track()", "Shop", "rights"))
    assert world.fleet.site.environments(world.fleet) == before
    assert "lxml" not in Path(f"/proc/{world.worker.process.pid}/maps").read_text()


def test_text_comes_as_it_is_and_other_types_are_named(web):
    text = "# Caf\u00e9 <b>\n\n  {}\n"
    kinds = ("text/plain", "text/markdown; charset=UTF-8", "application/ld+json")
    assert web.contents(*(web.page(typed(text, it)) for it in kinds), web.page(text.encode())) == [text] * 4
    endless, unnamed = web.contents(web.page(typed(drip(), "application/pdf")), web.page(b"\x89PNG\0"))
    assert "This is application/pdf" in endless
    assert "This is binary data" in unnamed


def test_a_fragment_is_read_and_a_page_without_text_says_so(web):
    pages = ("<p>Only this.</p>", "<html><body><script>render()</script></body></html>")
    fragment, empty = web.contents(*(web.page(typed(it, "text/html")) for it in pages))
    assert fragment == "Only this."
    assert "JavaScript" in empty


def test_other_encodings_come_out_right(web):
    russian, french, japanese = "Приливы бывают дважды в сутки.", "Un café “très” fort à 2 €.", "潮は満ちる。"
    declared = f'<html><head><meta charset="koi8-r"></head><body><p>{russian}</p></body></html>'
    assert web.contents(
        web.page(typed(declared.encode("koi8-r"), "text/html")),
        web.page(typed(french.encode("cp1252"), "text/plain; charset=ISO-8859-1")),
        web.page(typed(f"<p>{japanese}</p>".encode("sjis"), "text/html; charset=Shift_JIS")),
        web.page(typed(french.encode("utf-16"))),
        web.page(typed(russian, "text/plain; charset=nonsense")),
    ) == [russian, french, japanese, french, russian]


def test_the_urls_of_a_call_are_fetched_concurrently_and_fail_independently(web):
    together = threading.Barrier(2, timeout=TIMEOUT)
    first, second = (web.page(lambda _, it=it: (together.wait(), typed(it))[1]) for it in "ab")
    contents = web.contents(first, web.page((404, {}, b"")), "not a url", {"url": second}, first)
    assert contents[0::3] + contents[4:] == ["a", "b", "a"]
    assert "HTTP 404 Not Found" in contents[1]
    assert "not a valid URL" in contents[2]
    assert len(web.seen) == 3


@pytest.mark.parametrize(("count", "advice"), [(0, "must not be empty"), (6, "at most 5")])
def test_no_urls_or_too_many_are_refused_whole(web, count, advice):
    result = Tools(web.session()).web_extract(urls=[web.page(b"")] * count)
    assert (result.error.code, result.value["results"], web.seen) == ("invalid_arguments", [], [])
    assert advice in result.value["error"]


@pytest.mark.parametrize("more", ["a" * 300_000, [[]] * 1000], ids=["text", "values"])
def test_urls_that_are_too_large_to_keep_during_a_fetch_are_refused(web, more):
    result = Tools(web.session()).web_extract(urls=[{"url": web.page(b""), "more": more}])
    assert (result.error.details["violations"], web.seen) == (["'urls' is too large."], [])


def test_a_url_past_the_limit_is_not_fetched(web):
    longest = f"{web.page(typed(b'text', 'text/plain'))}?q=".ljust(8192, "a")
    assert web.contents(longest, longest + "a") == ["text", "The URL is over the limit of 8,192 bytes."]
    assert len(web.seen) == 1


def test_a_long_page_is_masked_and_then_loses_its_middle(web):
    url = web.page(typed("a" * 1490 + SECRET + "m" * 200_000 + "z" * 500))
    [content] = web.contents(url, char_limit=1)
    assert content.startswith("a" * 1490 + "[redacted-\n\n... [OUTPUT TRUNCATED")
    assert content.endswith("\n" + "z" * 500)
    assert "up to 100,000" in web.notices[0]
    for limit, length in ((None, 15_000), (10**9, 100_000)):
        [content] = web.contents(url, char_limit=limit)
        assert (round(len(content), -3), content.count("TRUNCATED")) == (length, 1)


def test_markdowns_escapes_do_not_hide_a_secret(web):
    page = (
        f"<html><body><article><p>{PROSE}</p><p>Key {SECRET} and ghp_{'a' * 30}</p></article></body></html>"
    )
    [content] = web.contents(web.page(typed(page, "text/html")))
    assert untagged(content).endswith("Key [redacted-secret:MINE] and [redacted-secret:github_token]")


def test_a_url_that_holds_a_credential_is_not_fetched(web):
    url = web.page(typed("open"))
    spelled = SECRET.replace("m", "%6D")
    urls = (f"{url}?q={SECRET}", f"{url}?q={spelled}", f"{url}?API_KEY=1", url.replace("//", "//me:pw@"))
    assert all("credential" in it for it in web.contents(*urls))
    assert web.seen == []
    assert web.contents(f"{url}?page_token=1") == ["open"]


def test_a_private_address_is_refused_however_it_is_spelled(web):
    url = web.page(typed("inside"))
    hosts = ("127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]")
    contents = web.contents(*(url.replace("127.0.0.1", it) for it in hosts), profile="public")
    assert all("private or reserved" in it for it in contents), contents
    assert web.seen == []


def test_the_domain_lists_apply_to_each_redirect(web):
    inner = web.page(typed("inside"))
    urls = (by_name(inner), web.page(redirect(by_name(inner))), web.page(redirect(inner)))
    direct, redirected, allowed = web.contents(*urls, profile="listed")
    assert direct == redirected == "localhost is blocked by the operator's list of domains."
    assert allowed == "inside"
    assert not any("localhost" in it.headers["Host"] for it in web.seen)


def test_redirects_end_and_lead_only_to_the_web(web):
    endless_body = (302, {"Location": web.page(typed("there"))}, drip())
    replies = (lambda it: redirect(it.path), redirect("file:///nothing"), redirect("http://[x"), endless_body)
    loop, file, broken, there = web.contents(*map(web.page, replies))
    assert "more than 10 times" in loop
    assert "not a valid URL" in file
    assert "valid" in broken
    assert there == "there"


def test_the_certificate_is_checked_against_the_name_that_was_asked_for(web, world):
    with http_server(lambda it: typed(it.headers["Host"]), world.tls) as server:
        named, numbered = web.contents(by_name(server.url), server.url)
    assert named == f"localhost:{server.port}"
    assert "certificate is not trusted" in numbered


def test_the_size_cap_counts_what_is_decompressed(web):
    fits, bomb = gzip.compress(b"fits"), gzip.compress(b"x" * 10_000_000)
    contents = web.contents(
        web.page(typed(fits, Content_Encoding="gzip")),
        web.page(typed(bomb, Content_Encoding="gzip")),
        web.page(typed(repeat(b"x" * 10_000))),
        web.page(typed(gzip.compress(bomb), Content_Encoding="gzip, gzip")),
        web.page(typed(fits[:-9], Content_Encoding="gzip")),
        profile="tight",
    )
    assert contents[:3] == ["fits", *["The answer is over the limit of 100,000 bytes."] * 2]
    assert all("cannot be undone" in it for it in contents[3:])


def test_neither_a_slow_server_nor_a_hostile_page_outlasts_the_deadline(web):
    urls = map(web.page, (typed(drip()), typed(HOSTILE, "text/html"), typed("quick")))
    assert web.contents(*urls, profile="hasty") == [*["It timed out after 1 s."] * 2, "quick"]
    assert web.converters() == []


def test_a_cancel_ends_the_download_the_conversion_and_the_backoff(web):
    hung_up = threading.Event()
    replies = (lambda _: typed(drip(hung_up)), typed(HOSTILE, "text/html"), (503, {"Retry-After": "25"}, b""))
    call = web.session().submit("web_extract", {"urls": list(map(web.page, replies))})
    eventually(web.converters, "the conversion to start")
    call.cancel()
    assert outcome_of(call) == ("cancelled", "cancelled")
    assert hung_up.wait(TIMEOUT)
    assert (web.converters(), len(web.seen)) == ([], 3)


def test_the_callers_timeout_ends_a_fetch(web):
    result = web.session().call("web_extract", {"urls": [web.page(typed(drip()))]}, timeout=0.3)
    assert (result.status, result.error.details["reason"]) == ("timeout", "deadline")


def test_transient_failures_are_retried_and_a_long_retry_after_is_reported(web):
    in_an_hour = formatdate(time.time() + 3600, usegmt=True)
    broken_off = (200, {"Content-Length": "100"}, b"short")
    urls = [
        web.page(in_turn((503, {"Retry-After": "soon"}, b""), broken_off, typed("at last"))),
        web.page((500, {}, b"")),
        web.page((429, {"Retry-After": "120"}, b"")),
        web.page((503, {"Retry-After": in_an_hour}, b"")),
        web.page((403, {}, b"")),
    ]
    recovered, failing, seconds, date, _ = web.contents(*urls)
    assert [sum(url.endswith(it.path) for it in web.seen) for url in urls] == [3, 3, 1, 1, 1]
    assert (recovered, failing) == ("at last", "The server answered HTTP 500 Internal Server Error.")
    assert "Retry in 120 s" in seconds
    assert "Retry in 3," in date


def test_a_retry_waits_for_as_long_as_the_server_asks(web):
    opens = []

    def limited(_):
        opens.append(time.monotonic() + 1)
        return found() if time.monotonic() >= opens[0] else (429, {"Retry-After": "1"}, b"")

    assert web.search(limited).status == "ok"
    assert len(web.seen) == 2


def test_the_cache_is_per_profile_expires_and_holds_no_failure(web):
    url = web.page(in_turn((404, {}, b""), typed("first"), typed("second"), typed("third"), typed("last")))
    assert "404" in web.contents(url)[0]
    assert web.contents(url) == web.contents(f"{url}#part") == ["first"]
    assert web.contents(url, profile="twin") == ["second"]
    assert web.contents(url, profile="forgetful") == ["third"]
    eventually(lambda: web.contents(url, profile="forgetful") == ["last"], "the entry to expire")


def test_searxng_may_be_private_and_one_answer_serves_any_limit(web):
    reply = found(None, "magnet:?xt=1", *(f"https://docs.test/{it}" for it in range(20)))
    result = web.search(reply, "public", query="é & ü", limit=1)
    first = {"title": "T", "url": "https://docs.test/0", "description": "C", "position": 1}
    assert result.value == {"success": True, "data": {"web": [first]}}
    more = web.search(reply, "public", query="é & ü", limit=100)
    assert [it["position"] for it in more.value["data"]["web"]] == list(range(1, 21))
    assert "at once" in more.notices[0]
    assert [it.query for it in web.seen] == [{"q": "é & ü", "format": "json"}]


def test_a_large_answer_is_read_and_masked_outside_the_worker(web, world):
    hit = {"title": SECRET, "url": "https://docs.test/", "content": "é" * 100_000}
    reply = json.dumps({"results": [hit], "more": [[]] * 1_000_000}).encode()
    web.search(found(), query="the first loads httpx")
    before = peak_megabytes(world.worker)
    [row] = web.search(reply).value["data"]["web"]
    assert (untagged(row["title"]), row["description"]) == ("[redacted-secret:MINE]", "é" * 2000)
    assert peak_megabytes(world.worker) < before + 25


def test_brave(web):
    hit = {"title": "Q &amp; A", "url": "https://docs.test/?a&copy=1", "description": "It&#x27;s"}
    [entry] = web.search({"type": "search", "web": {"results": [hit]}}, "brave").value["data"]["web"]
    assert entry == {"title": "Q & A", "url": hit["url"], "description": "It's", "position": 1}
    [request] = web.seen
    assert (request.path, request.headers["X-Subscription-Token"]) == ("/res/v1/web/search", BRAVE_KEY)
    assert request.query == {
        "q": web.name,
        "count": "20",
        "text_decorations": "false",
        "result_filter": "web",
    }
    assert web.search({"type": "search"}, "brave", query="nothing").value["data"] == {"web": []}


@pytest.mark.parametrize(
    ("longest", "more"), [("é" * 400, "é"), ("a\n" * 49 + "a", " a")], ids=["chars", "words"]
)
def test_a_query_past_braves_limits_is_not_sent(web, longest, more):
    refused = web.search({"type": "search"}, "brave", query=longest + more)
    assert (refused.error.code, web.seen) == ("invalid_arguments", [])
    assert "at most 400 characters and 50 words" in refused.error.message
    assert web.search({"type": "search"}, "brave", query=f" {longest} ").status == "ok"
    assert web.search(found(), query=longest + more).status == "ok"


@pytest.mark.parametrize("code", ["SUBSCRIPTION_TOKEN_INVALID", "VALIDATION"])
def test_only_braves_code_for_a_wrong_key_gets_advice_on_the_key(web, code):
    body = {"type": "ErrorResponse", "error": {"status": 422, "code": code, "detail": "It is invalid."}}
    message = web.search((422, {}, body), "brave").error.message
    assert ("check the API key" in message) == (code != "VALIDATION")
    assert message.endswith("It is invalid.")


def test_tavily_is_set_up_by_its_variables_and_a_program_never_sees_the_key(web):
    assert web.search(found("https://docs.test/"), "tavily").value["data"]["web"][0]["description"] == "C"
    [request] = web.seen
    assert (request.path, request.headers["Authorization"]) == ("/tavily/search", f"Bearer {TAVILY_KEY}")
    assert request.json == {"query": web.name, "max_results": 20}
    code = "import os; print(web_search('x')['data']['web'][0]['url'], 'TAVILY_API_KEY' in os.environ)"
    assert Tools(web.session("tavily")).run(code).split() == ["https://docs.test/", "False"]


def test_a_key_that_the_provider_quotes_is_hidden_even_where_masking_is_off(web, world):
    refused = web.search((401, {}, {"error": {"detail": f"{'x' * 290} {BRAVE_KEY}"}}), "brave")
    assert "check the API key" in refused.value["error"]
    hit = {"title": BRAVE_KEY, "url": f"https://docs.test/{BRAVE_KEY}", "description": BRAVE_KEY}
    echoed = web.search({"type": "search", "web": {"results": [hit]}}, "brave")
    assert echoed.status == "ok"
    assert BRAVE_KEY[:8] not in refused.model_dump_json() + echoed.model_dump_json() + world.worker.log


def test_a_key_follows_no_redirect_and_a_query_carries_no_secret(web):
    assert "HTTP 302" in web.search(redirect(web.page(found())), "brave").value["error"]
    assert web.search(found(), query=f"what is {SECRET}").status == "ok"
    assert [untagged(it.query["q"]) for it in web.seen] == [web.name, "what is [redacted-secret:MINE]"]


def test_the_domain_lists_filter_search_results(web):
    hosts = ("other.test", "a.docs.test", "ADS.docs.test.", "docs.test@other.test", "docs.test")
    result = web.search(found(*(f"https://{it}/" for it in hosts)), "listed", limit=2)
    kept = [(it["position"], it["url"]) for it in result.value["data"]["web"]]
    assert kept == [(1, "https://a.docs.test/"), (2, "https://docs.test/")]
    assert "left out 3" in result.notices[0]


@pytest.mark.parametrize(
    ("reply", "code", "cause"),
    [
        ((403, {}, b"Forbidden"), "tool_failed", "search.formats"),
        (b"<html>", "tool_failed", "not in the format"),
        (json.dumps({"results": [1]}).encode(), "tool_failed", "not in the format"),
        ({"results": [], "unresponsive_engines": [["bing", "CAPTCHA"]]}, "tool_failed", "answer: bing"),
        (b" " * 100_001, "limit_exceeded", "100,000 bytes"),
        (lambda _: typed(drip()), "timeout", "timed out"),
    ],
    ids=["no-json", "html", "other-json", "no-engine", "large", "slow"],
)
def test_a_providers_failure_is_explained(web, reply, code, cause):
    result = web.search(reply, "tight")
    assert (result.error.code, result.value["success"]) == (code, False)
    assert cause in result.value["error"]
