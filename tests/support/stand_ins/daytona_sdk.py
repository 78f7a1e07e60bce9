"""The part of Daytona's SDK that the backend uses."""

import base64
import dataclasses
import os
import select
import shutil
from collections import deque

import daytona
from daytona import v2
from daytona.v2._sync.daytona import Daytona as RealClient

from support.stand_ins.cloud import CREDENTIAL, PATH, Cloud
from support.stand_ins.conformance import stands_for

KEPT_FRAMES = 16


def install(patch):
    patch(daytona.Daytona, "v2", property(lambda _: Client()))


def _reach():
    cloud = Cloud()
    if cloud.suffers("unreachable"):
        raise v2.ConnectionError("Cannot connect to the host")
    if cloud.suffers("throttled"):
        raise v2.RateLimitError("Too many requests", status_code=429, retry_after_ms=1)
    if (given := os.environ.get("DAYTONA_API_KEY")) != CREDENTIAL:
        raise v2.AuthenticationError(f"The key {given} is not valid")
    return cloud


def _made(kind, **known):
    """Build one of the SDK's own data classes, with the fields that do not matter left empty."""
    return kind(**{field.name: None for field in dataclasses.fields(kind)} | known)


def _fitting(kind, given):
    assert given.keys() <= kind.__annotations__.keys(), f"{given} is not a {kind.__name__}."
    return given


@stands_for(v2.VolumesService)
class Volumes:
    def get(self, name, /, *, create=False):
        if create:
            _reach().add_volume(name)
        if name not in Cloud().volumes():
            raise v2.NotFoundError(name)
        return _made(v2.Volume, id=f"vol_{name}", name=name, status="ready")

    def iter(self):
        for name in _reach().volumes():
            yield _made(v2.Volume, id=f"vol_{name}", name=name, status="ready")

    def delete(self, name, /):
        if any(box.request["volume"] == name for box in _reach().boxes()):
            raise v2.ConflictError("The volume is in use")
        Cloud().remove_volume(self.get(name).name)


@stands_for(RealClient)
class Client:
    volumes = Volumes()

    def current_api_key(self):
        _reach()
        return _made(v2.ProjectApiKey, project_id="project")

    def create_from_build(
        self, builder, /, *, resources, volumes, lifecycle_policy, network_policy, **options
    ):
        if _reach().suffers("refusal"):
            raise v2.LimitExceededError(f"The quota of {CREDENTIAL} is used up")
        mounts = {mount.mount_path: mount.volume_id.removeprefix("vol_") for mount in volumes or []}
        request = {
            "image": builder.to_dockerfile().split()[1],
            "resources": {name: it for name, it in dataclasses.asdict(resources).items() if it is not None},
            "volume": mounts.get("/workspace"),
            "lifecycle_policy": _fitting(v2.LifecyclePolicyOptions, lifecycle_policy),
            "block_network": _fitting(v2.NetworkPolicyInput, network_policy or {}).get("block_all", False),
        }
        return Sandbox(Cloud().create(request | options), "starting")

    def get(self, sandbox_id, /):
        for box in _reach().boxes():
            if box.id == sandbox_id:
                return Sandbox(box)
        raise v2.NotFoundError(sandbox_id)

    def search_iter(self, *, labels):
        for box in [] if _reach().is_due("stale_search") else Cloud().boxes():
            if labels.items() <= box.request["labels"].items():
                yield Sandbox(box)


@stands_for(v2.Sandbox)
class Sandbox:
    id = state = labels = None

    def __init__(self, box, state="started"):
        self._box = box
        self.id, self.state, self.labels = box.id, state, box.request["labels"]

    @property
    def process(self):
        if self.state != "started":
            raise v2.SandboxNotRunningError(self.id)
        return Processes(self._box)

    def wait(self, *, until, timeout):
        self.state = until

    def update_lifecycle_policy(self, *, timeout_seconds):
        try:
            self._box.note({"timeout_seconds": timeout_seconds})
        except FileNotFoundError:
            raise v2.NotFoundError(self.id) from None

    def delete(self, *, timeout):
        self._box.remove()


@stands_for(v2.ProcessService)
class Processes:
    def __init__(self, box):
        self._box = box

    def start(self, *, argv, cwd, stdin="closed", keep_logs="on_exit_ttl"):
        if not shutil.which(argv[0], path=PATH):
            raise v2.ProcessStartFailedError(f"{argv[0]}: not found")
        if (stdin, keep_logs) == ("closed", "none"):
            return self._box.run_first(argv)
        assert (stdin, keep_logs) == ("open", "on_exit_ttl")
        return ProcessHandle(self._box.run(argv))


@stands_for(v2.ProcessHandle)
class ProcessHandle:
    def __init__(self, command):
        self._command = command
        self._open = {command.stdout: "stdout", command.stderr: "stderr"}
        self._log = deque(maxlen=KEPT_FRAMES)
        self._count = 0

    def write_stdin(self, data, /):
        self._command.write(data)

    def delete(self):
        self._command.end_input()

    def stream_logs(self, *, cursor=None, encoding):
        assert encoding == "base64"
        yield from [event for event in self._log if int(event.cursor) > int(cursor or 0)]
        while event := self._next_frame():
            if Cloud().suffers("cut_stream"):
                raise v2.ConnectionError("The stream was cut short")
            if Cloud().suffers("lost_frame"):
                yield _made(v2.StreamLogWarningEvent, type="warning", cursor=event.cursor)
            else:
                yield event
        yield _made(v2.StreamLogStateEvent, type="state", cursor=str(self._count))
        yield v2.StreamLogEofEvent(cursor=str(self._count))

    def _next_frame(self):
        while self._open:
            pipe = select.select(list(self._open), [], [])[0][0]
            if data := pipe.read(65536):
                self._count += 1
                cursor, text = str(self._count), base64.b64encode(data).decode()
                frame = _made(v2.LogFrame, cursor=cursor, channel=self._open[pipe], data=text)
                self._log.append(v2.StreamLogFrameEvent(frame=frame, cursor=cursor))
                return self._log[-1]
            del self._open[pipe]
            pipe.close()
        return None

    def __del__(self):
        for pipe in self._open:
            pipe.close()
