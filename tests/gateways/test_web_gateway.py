"""The example in `examples/web_gateway`, used as its page uses it."""

import json
import subprocess
import sys

import httpx2
import pytest

from support.machine import ROOT
from support.services import clean_environment
from support.waiting import TIMEOUT, eventually


@pytest.fixture
def page(no_process_is_left):
    argv = [sys.executable, ROOT / "examples/web_gateway/gateway.py"]
    with subprocess.Popen(argv, env=clean_environment(), stdout=subprocess.PIPE, text=True) as gateway:
        try:
            origin, key = gateway.stdout.readline().split()[1].split("/#")
            assert origin.startswith("http://127.0.0.1:")
            headers = {"X-Key": key, "Origin": origin}
            with httpx2.Client(base_url=origin, headers=headers, timeout=TIMEOUT, trust_env=False) as http:
                yield http
        finally:
            gateway.terminate()


def run(page, command, choice=None):
    with page.stream("POST", "/run", json={"command": command}) as response:
        for event in map(json.loads, response.iter_lines()):
            if event["type"] == "approval_requested":
                answer = {"request_id": event["request_id"], "choice": choice}
                assert page.post("/answer", json=answer, headers={"X-Key": "wrong"}).status_code == 403
                assert page.post("/answer", json=answer).json() is True
            yield event


def test_the_example_streams_asks_stops_and_serves_only_its_own_page(page, sleeper):
    for path in ("/", "/page.js", "/page.css"):
        assert (
            "frame-ancestors 'none'" in page.get(path).raise_for_status().headers["content-security-policy"]
        )
    for headers in ({"X-Key": ""}, {"Origin": "https://site.example"}):
        assert page.post("/run", json={"command": "echo > foreign"}, headers=headers).status_code == 403
    for body in ("{", "[]", '{"command": 1}'):
        assert page.post("/run", content=body).status_code == 400
    assert page.post("/answer", json={"request_id": "another's", "choice": "once"}).status_code == 400

    *_, denied = run(page, "touch denied", "deny")
    assert denied["result"]["status"] == "denied"
    *_, allowed = run(page, "touch allowed; ls", "once")
    assert allowed["result"]["value"]["output"] == "allowed"

    events = run(page, f"echo early; {sleeper}")
    assert next(it for it in events if it["type"] == "output")["text"] == "early\n"
    eventually(sleeper.count, "the command to go on")
    events.close()
    eventually(lambda: not sleeper.count(), "the command to be cancelled")
