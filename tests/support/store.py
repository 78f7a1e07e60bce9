"""Plays a fleet's clients and workers against a real Redis, by calling the store's functions directly."""

import json
import re
import uuid
from functools import cache

from hermes_tasks.config.profiles import ProfileLimits
from hermes_tasks.model.address import BrokerAddress
from hermes_tasks.model.result import Result
from hermes_tasks.store import calls, events, sessions, workers
from hermes_tasks.store.audit import AuditReader
from hermes_tasks.store.connection import Store
from hermes_tasks.store.environments import EnvironmentSpec, EnvironmentStore
from hermes_tasks.store.heads import HeadRecords
from hermes_tasks.store.workspaces import PlaceReporter, WorkspaceStore
from hermes_tasks.toolsets.scope import Selection, ToolManifest
from support.machine import ROOT
from support.waiting import TIMEOUT, eventually

LUA = ROOT / "hermes_tasks/store/lua"
FAR_FUTURE = 2**50
_DESCRIBE_KEYS = """
local found = {}
for _, key in ipairs(redis.call('KEYS', ARGV[1])) do
  table.insert(found, key .. ' ' .. redis.call('TYPE', key).ok .. ' ' .. redis.call('PTTL', key))
end
return table.concat(found, '\\n')
"""


@cache
def key_map():
    """Return a pattern for "<key> <type>" that matches what lib/keys.lua lists, and Celery's queues."""
    listed = re.findall(r"^--   (\S+) \((\w+)\)$", (LUA / "lib/keys.lua").read_text(), re.MULTILINE)
    entries = "|".join(f":{name} {kind}" for name, kind in listed)
    entries = re.sub(r"<\w+>", "[^:]+", entries.replace("<level>", "(session|profile):<name>"))
    return re.compile(rf"{entries}|\.[^:]+ list")


class CheckedStore(Store):
    """A store that checks after each script that every key has an expiry and is in the key map."""

    def __init__(self, redis, namespace):
        super().__init__(BrokerAddress.parse(redis.url, namespace), reply_timeout=TIMEOUT)
        self.scripts_run = set()
        self.damaged_keys = set()
        self._admin = redis.admin

    def run(self, script, /, **arguments):
        reply = super().run(script, **arguments)
        self.scripts_run.add(script)
        namespace = self.address.namespace
        for line in self._admin.eval(_DESCRIBE_KEYS, 0, f"{namespace}*").splitlines():
            key, kind, ttl = line.split()
            if key not in self.damaged_keys:
                assert ttl != "-1", f"After {script}, {key} has no expiry."
                entry = f"{key.removeprefix(namespace)} {kind}"
                assert key_map().fullmatch(entry), f"After {script}, the {kind} {key} is not in the key map."
        return reply


class Broker:
    """One namespace of a Redis server, with a client's operations and ways to look inside."""

    def __init__(self, redis, timings):
        self.admin = redis.admin
        self.namespace = f"hermes-{uuid.uuid4().hex}"
        self.store = CheckedStore(redis, self.namespace)
        self.key = self.store.key
        self.workspaces = WorkspaceStore(self.store)
        self.shared_queue = f"{self.namespace}.default.local"
        self.timings = timings
        self._subscriptions = []

    def close(self):
        for subscription in self._subscriptions:
            subscription.close()
        self.store.close()

    def worker(self, name="w", place="here", *, workspaces=(), **options):
        """Join a worker that reports `workspaces` at its place. With None it does not report yet."""
        worker = Worker(self, name, place, **options)
        if workspaces is not None:
            worker.report_workspaces(*workspaces)
        return worker

    def session(self, name="s", parent=None, selection=None, **overrides):
        record = sessions.SessionRecord(
            "default", name, [selection or Selection()], parent and parent.key, **overrides
        )
        return sessions.open_session(self.store, record)

    def new_call(self, session, arguments="{}", **options):
        return calls.NewCall(str(uuid.uuid4()), session.key, "default", "terminal", arguments, **options)

    def send(self, call, waiter="", not_after=FAR_FUTURE, unanswered_epoch=""):
        return calls.submit(self.store, call, waiter, not_after, unanswered_epoch)

    def submit(self, session, arguments="{}", **options):
        """Submit a call that must be accepted, and return its id."""
        submission = self.send(self.new_call(session, arguments, **options))
        assert submission.outcome == "sent", submission
        return submission.id

    def result(self, call_id):
        return events.read_result(self.store, call_id, "nobody").result

    def outcome(self, call_id):
        """Return a finished call's status and why it ended, or None if it is unfinished."""
        result = self.result(call_id)
        return result and (result.status, result.error and result.error.details.get("reason"))

    def events(self, call_id, after=events.FIRST_CURSOR):
        return events.read_call_events(self.store, call_id, "nobody", after).events

    def audit(self):
        return list(AuditReader(self.store, None, None).read())

    def field(self, kind, name, field):
        return self.admin.hget(self.key(kind, name), field)

    def owner(self, session):
        return self.field("session", session.key, "owner")

    def messages(self, queue):
        """Return the headers of the Celery messages in a queue, oldest first."""
        return [json.loads(it)["headers"] for it in reversed(self.admin.lrange(queue, 0, -1))]

    def queued_in(self, queue):
        return [it["id"] for it in self.messages(queue)]

    def is_admitted(self, call_id):
        return bool(self.admin.sismember(self.key("profile", "default", "admitted"), call_id))

    def listen(self, channel):
        """Subscribe, and return a function that returns the messages published since it was last called."""
        subscription = self.admin.pubsub()
        self._subscriptions.append(subscription)
        subscription.subscribe(channel)
        assert subscription.get_message(timeout=TIMEOUT)["type"] == "subscribe"

        def received():
            self.admin.publish(channel, "end")
            return list(iter(lambda: subscription.get_message(timeout=TIMEOUT)["data"], "end"))

        return received

    def damage(self, *parts):
        """Put a string where the scripts expect another type."""
        self.store.damaged_keys.add(self.key(*parts))
        self.admin.set(self.key(*parts), "damaged")

    def start_new_epoch(self):
        """Do what the embedded stack does when Redis's files may be incomplete."""
        self.admin.hdel(self.key("broker"), "epoch", "replid")


class Worker:
    """A worker's lease, with the operations that a real worker performs under it."""

    def __init__(
        self,
        broker,
        name,
        place,
        limits=None,
        toolsets=None,
        worker_id=None,
        had_lease=False,
        reattach_seconds=0,
        code="a",
        store_id="",
    ):
        self.store_id = store_id
        self.reattach_seconds = reattach_seconds
        self.broker, self.store, self.name, self.place = broker, broker.store, name, place
        self.queue = f"{broker.namespace}.worker.{name}.{uuid.uuid4().hex}"
        self.destination = f"to-{place}"
        identity = workers.WorkerIdentity(
            name=name, worker_id=worker_id or name, queue=self.queue, host="host", pid=1, guest_code=code
        )
        self.lease = workers.join(self.store, identity, self._manifest(limits, toolsets), had_lease=had_lease)
        self.environments = EnvironmentStore(self.store, lambda: self.lease)
        self.heads = HeadRecords(self.store, lambda: self.lease)

    def publish(self, limits=None, toolsets=None, *, serves=True):
        workers.publish(self.store, self.lease, self._manifest(limits, toolsets, serves=serves))

    def heartbeat(self, store_state="up"):
        return workers.heartbeat(
            self.store, self.lease, workers.StoreStatus(location="/s", state=store_state)
        )

    def claim(self, call_id, attempt="first"):
        return calls.claim(self.store, call_id, self.lease, attempt, ["tool"])

    def start(self, session, **options):
        """Submit a call, claim it, and return its id."""
        call_id = self.broker.submit(session, **options)
        assert self.claim(call_id).id == call_id
        return call_id

    def report(self, call_id, *reports):
        calls.report(self.store, call_id, self.lease, [calls.Report(*it) for it in reports])

    def finish(self, call_id, value="done", **options):
        result = Result(status="ok", value=value, worker=self.name)
        return calls.finish(self.store, call_id, self.lease, result, **options)

    def run(self, session, value="done", **options):
        """Submit a call, claim it, finish it, and return its id."""
        call_id = self.start(session, **options)
        assert self.finish(call_id, value)
        return call_id

    def report_workspaces(self, *names):
        reporter = PlaceReporter(
            worker=self.name, backend="local", destination=self.destination, retention_seconds=3600
        )
        return self.broker.workspaces.report(self.place, reporter, list(names))

    def environment_spec(self, session, **changes):
        fields = {
            "id": uuid.uuid4().hex,
            "session": session.key,
            "token": session.token,
            "name": session.name,
            "profile": "default",
            "backend": "local",
            "place": self.place,
            "fingerprint": "fingerprint",
            "persistent": True,
            "lifetime_seconds": 300,
            "max_age_seconds": 3600,
            "retention_seconds": 3600,
            "borrowed": None,
        }
        return EnvironmentSpec(**fields | changes)

    def create_environment(self, session, checkout=None, **changes):
        """Take the session with a call, and record an environment for it."""
        self.run(session)
        spec = self.environment_spec(session, **changes)
        self.environments.reserve(spec, self.destination)
        return self.environments.activate(spec.id, self.destination, checkout)

    def leave(self):
        workers.leave(self.store, self.lease)

    def die(self):
        """Let the lease lapse, and return when it has been reaped. Other workers' leases stay long."""
        self.broker.timings(lease=0.01)
        self.heartbeat()

        def is_reaped():
            workers.request_sweeps(self.store, 3600)
            return not self.broker.admin.exists(self.broker.key("lease", self.lease))

        eventually(is_reaped, "the worker to be reaped")
        self.broker.timings(lease=600)

    def _manifest(self, limits, toolsets, *, serves=True):
        profile = workers.ServedProfile(
            backend="local",
            destination=self.destination,
            place=self.place,
            workspace="own",
            reattach_seconds=self.reattach_seconds,
            limits=ProfileLimits(**limits or {}).model_dump_json(exclude_none=True),
        )
        tools = ToolManifest(
            tools=[], toolsets=toolsets or {}, ceilings=[], scoped_helpers=False, overrides=[]
        )
        return workers.WorkerManifest(
            concurrency=4,
            store=self.store_id,
            shares_store=self.store_id == "shared",
            recoverable="tool:terminal upload",
            profiles={"default": profile} if serves else {},
            tool_manifests={"default": tools.model_dump_json() if serves else ""},
        )


def session_ref(session):
    return f"{session.key}.{session.token}"
