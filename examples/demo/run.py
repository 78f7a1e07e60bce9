"""Runs program.py on a copy of project/, through an embedded broker and a real Celery worker."""

import shutil
import sys
import tempfile
from pathlib import Path

from hermes_tasks import Client

HERE = Path(__file__).parent


def show(event):
    match event.type:
        case "started":
            print(f"Running on worker {event.worker}")
        case "output":
            print(event.text, end="")
        case "nested_started":
            print(f"  -> {event.tool}: {event.summary}")
        case "nested_finished":
            print(f"  <- {event.status} in {event.duration * 1000:.0f} ms")
    sys.stdout.flush()


def run(config=None):
    with tempfile.TemporaryDirectory() as folder, Client.embedded(config) as client:
        shutil.copytree(HERE / "project", folder, dirs_exist_ok=True)
        session = client.session("demo", cwd=folder)
        call = session.submit("execute_code", {"code": (HERE / "program.py").read_text()})
        for event in call.events():
            show(event)
        return call.result()


result = run()
if result.error and result.error.code == "backend_unavailable":
    print("This machine cannot make a sandbox. The demo's program is harmless, so it runs without one.")
    result = run(HERE / "no-sandbox.yaml")

print(f"Finished: {result.status}, after {len(result.calls)} nested calls")
sys.exit(result.error and result.error.message)
