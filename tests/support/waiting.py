"""Waiting on conditions, with deadlines."""

import time

TIMEOUT = 30


def eventually(condition, what="the condition", seconds=TIMEOUT):
    """Poll until `condition` returns a true value, and return that. Polling slows down to spare the CPU."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"Waited {seconds} s for {what() if callable(what) else what}."
        time.sleep(min(0.25, 0.02 + waited / 15))
    return value


def output_until(call, text):
    """Follow a call until it has printed `text`, and return all that it has printed."""
    seen = ""
    for event in call.events(timeout=TIMEOUT):
        seen += event.text if event.type == "output" else ""
        if text in seen:
            return seen
    raise AssertionError(f"The call ended without printing {text!r}: {call.result()}")


def until_started(call):
    first = next(call.events(timeout=TIMEOUT))
    assert first.type == "started", first
    return call
