"""A real S3 server, SeaweedFS, on loopback."""

import json
import os
import secrets
import socket
import subprocess
import urllib.request
from contextlib import ExitStack, suppress

import pytest

from hermes_tasks.snapshots.errors import StoreUnavailableError
from hermes_tasks.snapshots.s3 import S3Bucket
from support.machine import need
from support.waiting import eventually

BUCKET = "snapshots"
needs_s3 = pytest.mark.xdist_group("s3")
"""Marks the tests that use the fixture `s3_location`, so that the whole suite starts one server."""

_PORTS = [f"{it}.port{kind}" for it in ("s3", "filer", "master", "volume") for kind in ("", ".grpc")]


def set_aws_variables(monkeypatch, port, key_id, secret):
    """Give obstore keys and an endpoint on loopback. It then contacts nothing else."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", key_id)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


class Seaweed:
    """The server, with one bucket and one user, who cannot create buckets."""

    def __init__(self, folder):
        program = need("weed")
        with ExitStack() as stack:
            ports = {
                name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                for name in _PORTS
            }
        self.port = ports["s3.port"]
        keys = {"accessKey": f"id{secrets.token_hex(6)}", "secretKey": f"plain-{secrets.token_hex(4)}-words"}
        self._keys = keys
        user = {"name": "worker", "credentials": [keys], "actions": ["Read", "Write", "List"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 40,
            "volume.minFreeSpace": 0,
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "users.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        with (folder / "log").open("w") as log:
            argv = [program, "server", *(f"-{name}={value}" for name, value in options.items())]
            self.process = subprocess.Popen(
                argv, cwd=folder, env={}, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            eventually(lambda: self._make_bucket(ports["filer.port"]), "SeaweedFS to start", seconds=60)
            eventually(self._accepts_objects, "SeaweedFS to accept an object", seconds=60)
        except BaseException:
            self.close()
            raise

    def _make_bucket(self, filer_port):
        request = urllib.request.Request(f"http://127.0.0.1:{filer_port}/buckets/{BUCKET}/", method="POST")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), opener.open(request, timeout=30):
            return True

    def _accepts_objects(self):
        with pytest.MonkeyPatch.context() as patch, suppress(StoreUnavailableError):
            self.set_variables(patch)
            for _ in range(2):  # the second object waits until the server is 15 seconds old
                S3Bucket(self.new_location()).create("ready", b"ready")
            return True

    def set_variables(self, monkeypatch):
        set_aws_variables(monkeypatch, self.port, *self._keys.values())

    def new_location(self):
        return f"s3://{BUCKET}/test/{secrets.token_hex(6)}"

    def close(self):
        self.process.kill()
        self.process.wait()
