"""Modal and Daytona: through real workers against stand-ins, and on request against the services."""

import os
import secrets
import socket
import sys
import threading
from contextlib import closing
from importlib import import_module
from types import SimpleNamespace

import pytest

from hermes_tasks.backends.base import BackendContext, BackendError, Spec
from hermes_tasks.backends.registry import backend_for
from hermes_tasks.config.terminal import Terminal
from support.machine import open_folder, stdio_proxies
from support.services import Fleet
from support.sessions import Tools, run_until
from support.sites import Site
from support.stand_ins.cloud import CREDENTIAL, Box
from support.stand_ins.conformance import Twin, stands_for
from support.waiting import TIMEOUT, eventually

SERVICES = ["modal", "daytona"]
on_both = pytest.mark.parametrize("site", SERVICES, indirect=True, scope="session")
on_daytona = pytest.mark.parametrize("site", ["daytona"], indirect=True, scope="session")
PLAIN = {"default": {}}
PROFILES = {
    "default": {},
    "sized": {
        "container_cpu": 1.25,
        "container_memory": 700,
        "container_disk": 9000,
        "max_age_seconds": 3000,
    },
    "unlimited": {"container_cpu": 0, "container_memory": 0, "container_disk": 0},
    "offline": {"container_network": False},
    "ephemeral": {"container_persistent": False},
    "no-python": {"python": "/no/python"},
}


@pytest.fixture
def cloud(site):
    site.clear()  # the tool suite leaves workspaces
    yield site.cloud
    site.clear()


@pytest.fixture
def fleet(no_process_is_left, request):
    """A fleet that stops before the sandboxes are cleared, or its workers would try to reattach to them."""
    if "cloud" in request.fixturenames:
        request.getfixturevalue("cloud")
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def served(site):
    with open_folder() as folder, closing(Fleet(folder)) as fleet:
        fleet.worker(
            "the-owner", site=site, profiles={name: {"terminal": it} for name, it in PROFILES.items()}
        )
        yield fleet


@pytest.fixture
def open_session(served, cloud):
    opened = []

    def open_session(name=None, **options):
        opened.append(client.session(name or secrets.token_hex(8), **options))
        return Tools(opened[-1])

    with served.client() as client:
        yield open_session
        cloud.mend()
        for session in opened:
            session.close()


@pytest.fixture
def make_backend(site, cloud, monkeypatch):
    """Return a factory of backends that run in this process, against the stand-in."""
    for name, value in site.env.items():
        monkeypatch.setenv(name, value)
    import_module(f"support.stand_ins.{site.name}_sdk").install(monkeypatch.setattr)
    if site.name == "daytona":
        monkeypatch.setattr("hermes_tasks.backends.daytona.SEARCH_DELAY", 0.2)
    return lambda namespace="hermes", **terminal: backend_named(site.name, namespace, **terminal)


def backend_named(name, namespace="hermes", **terminal):
    return backend_for(
        BackendContext(namespace, "worker@host", state=None), Terminal(backend=name, **terminal)
    )


def start_sandbox(backend, progress=lambda _: None):
    spec = Spec(secrets.token_hex(16), secrets.token_hex(16), "default", progress, "secret", {}, 0)
    backend.start(spec, ["sleep", "infinity"])
    return spec


def request_of(tools, cloud):
    tools.sh("true")
    (box,) = cloud.boxes()
    return box.request


def why_unavailable(tools):
    result = tools.terminal(command="true")
    assert result.error.code == "backend_unavailable", result
    return result.error.message


@on_both
def test_resources_are_asked_for_as_limits(open_session, cloud, site):
    expected = {
        "modal": {"cpu": [1.25, 1.25], "memory": [700, 700], "timeout": 3600},
        "daytona": {
            "resources": {"cpu_max": 1.5, "memory_max_mib": 700, "disk_max_mib": 9000},
            "lifecycle_policy": {"timeout_seconds": 390, "on_timeout": "delete", "idle_expiry_seconds": -1},
        },
    }[site.name]
    request = request_of(open_session(profile="sized"), cloud)
    assert {name: request[name] for name in expected} == expected


@on_both
def test_zero_leaves_a_resource_to_the_service(open_session, cloud, site):
    expected = {"modal": {"cpu": None, "memory": None, "timeout": 86400}, "daytona": {"resources": {}}}[
        site.name
    ]
    request = request_of(open_session(profile="unlimited"), cloud)
    assert {name: request[name] for name in expected} == expected


@on_both
@pytest.mark.parametrize(("profile", "is_blocked"), [("default", False), ("offline", True)])
def test_the_network_can_be_turned_off(open_session, cloud, profile, is_blocked):
    assert request_of(open_session(profile=profile), cloud)["block_network"] is is_blocked


@on_both
def test_a_sandbox_has_the_image_and_labels_but_no_credential(open_session, served, cloud):
    tools = open_session(image="example/image:2")
    request = request_of(tools, cloud)
    assert request["image"] == "example/image:2"
    assert request["labels"]["hermes-tasks.namespace"] == "hermes"
    assert request["labels"]["hermes-tasks.owner"].startswith("the-owner")
    assert CREDENTIAL not in f"{request} {tools.sh('env')}"


@on_both
@pytest.mark.parametrize(("profile", "kept"), [("default", ["file"]), ("ephemeral", [])])
def test_only_a_persistent_workspace_outlives_its_sandbox(open_session, cloud, profile, kept):
    name = secrets.token_hex(8)
    first = open_session(name, profile=profile)
    first.sh("touch /workspace/file /tmp/elsewhere")
    first.session.close()
    assert (cloud.boxes(), len(cloud.volumes())) == ([], len(kept))
    assert open_session(name, profile=profile).sh("ls /workspace; test ! -e /tmp/elsewhere").split() == kept


@on_both
def test_a_sandbox_that_the_service_has_ended_is_replaced(open_session, served, cloud):
    tools = open_session()
    tools.sh("echo kept > file")
    cloud.boxes()[0].remove()
    eventually(lambda: not served.environments(), "the worker to notice")
    result = tools.terminal(command="cat file")
    assert result.value["output"] == "kept"
    assert "was lost" in result.notices[0]


@on_both
def test_an_unreachable_service_is_reported_and_then_used_again(open_session, cloud):
    tools = open_session()
    cloud.cause("unreachable", times=20)
    assert "cannot be reached" in why_unavailable(tools)
    cloud.mend()
    assert tools.sh("echo back") == "back"


@on_both
def test_a_refusal_is_passed_on_without_the_credential(open_session, cloud):
    cloud.cause("refusal", times=2)
    assert "The quota of *** is used up" in why_unavailable(open_session())
    assert cloud.is_due("refusal"), "Only connections are tried again."


@on_both
def test_an_image_without_python_says_so_and_leaves_no_sandbox(open_session, site):
    assert "terminal.python" in why_unavailable(open_session(profile="no-python"))
    assert site.environments(None) == []


@on_daytona
def test_a_cut_stream_is_resumed_without_a_gap(open_session, cloud):
    tools = open_session()
    tools.sh("true")
    cloud.cause("cut_stream", times=2)
    for _ in range(2):  # one command's whole answer may be a single frame
        assert tools.sh("seq 5000").split() == [str(number) for number in range(1, 5001)]
    assert not cloud.is_due("cut_stream")


@on_daytona
def test_a_lost_frame_is_sent_again_on_a_new_stream(open_session, cloud):
    tools = open_session()
    tools.sh("true")
    cloud.cause("lost_frame")
    assert tools.sh("echo x >> runs; cat runs") == "x"
    assert (cloud.is_due("lost_frame"), tools.sh("cat runs")) == (False, "x")


@on_both
def test_bad_credentials_are_reported_without_being_shown(fleet, site):
    worker = fleet.worker(site=site, profiles=PLAIN, env={site.secret_variable: "a-wrong-credential"})
    message = why_unavailable(Tools(fleet.client().session("s")))
    assert site.secret_variable in message
    assert "a-wrong-credential" not in message + worker.log


def restart_the_worker_and_then_the_sandbox(fleet, site, seconds=TIMEOUT):
    namespace = f"hermes-test-{secrets.token_hex(2)}"
    client = fleet.client(namespace=namespace)

    def sh(command):
        result = client.session("s").call("terminal", {"command": command}, timeout=seconds)
        assert (result.status, result.value["exit_code"], result.notices) == ("ok", 0, []), result
        return result.value["output"]

    first = fleet.worker("w", site=site, profiles=PLAIN, namespace=namespace)
    try:
        sh("export MARK=same; echo kept > /workspace/file")
        first.stop()
        fleet.worker("w", site=site, profiles=PLAIN, namespace=namespace)
        assert sh("echo $MARK") == "same"
        client.session("s").close()
        assert sh("echo ${MARK-new}; cat /workspace/file; rm /workspace/file") == "same\nkept"
    finally:
        client.session("s").close()


@on_both
def test_a_restarted_worker_reattaches(fleet, site, cloud):
    restart_the_worker_and_then_the_sandbox(fleet, site)
    assert (cloud.boxes(), cloud.volumes()) == ([], [])


@on_both
@pytest.mark.usefixtures("short_leases")
def test_another_worker_takes_over_from_one_that_was_killed(fleet, site, cloud):
    first = fleet.worker("w", site=site, profiles=PLAIN)
    tools = Tools(fleet.client().session("s"))
    tools.sh("export MARK=same")
    call = run_until(tools.session, "go", "echo out")
    first.process.kill()
    first.process.wait()
    fleet.worker("w", site=site, profiles=PLAIN)
    assert tools.sh("touch go; echo $MARK") == "same"
    assert call.result(TIMEOUT).value["output"] == "in\nout"


@on_both
def test_each_namespace_lists_and_removes_only_its_own(make_backend):
    names = ["a", "a-b", "n" * 63 + "1", "n" * 63 + "2"]
    specs = {name: start_sandbox(make_backend(name)) for name in names}
    for name, spec in specs.items():
        backend = make_backend(name)
        assert (backend.environments(), backend.workspaces()) == ([spec.id], [spec.workspace])
        for _ in range(2):
            backend.destroy(spec.id)
            backend.remove_workspace(spec.workspace)
        assert (backend.environments(), backend.workspaces(), backend.attach(spec.id)) == ([], [], None)


@on_both
def test_a_connection_is_retried_a_limited_number_of_times(make_backend, cloud):
    backend = make_backend()
    spec = start_sandbox(backend)
    cloud.cause("unreachable", times=5)
    with pytest.raises(BackendError, match="cannot be reached"):
        backend.destroy(spec.id)
    backend.destroy(spec.id)
    assert cloud.boxes() == []


@on_both
def test_a_service_that_is_down_is_not_taken_for_one_without_workspaces(make_backend, cloud):
    cloud.cause("unreachable", times=20)
    with pytest.raises(BackendError, match="cannot be reached"):
        make_backend().workspaces()


@on_daytona
def test_a_start_and_a_removal_wait_out_a_rate_limit(make_backend, cloud):
    backend = make_backend(container_persistent=False)
    cloud.cause("throttled", times=2)
    spec = start_sandbox(backend)
    cloud.cause("throttled")
    backend.destroy(spec.id)
    assert (cloud.is_due("throttled"), cloud.boxes()) == (False, [])


@pytest.mark.parametrize("site", ["modal"], indirect=True, scope="session")
def test_a_volume_is_dated_by_its_newest_file(make_backend, cloud):
    backend, name = make_backend(), secrets.token_hex(16)
    assert (backend.workspace_modified(name), cloud.volumes()) == (0, [])
    cloud.add_volume(volume := f"hermes-tasks-hermes-{name}")
    for modified in (1000, 2000, 2**32):
        (file := cloud.folder / "volumes" / volume / str(modified)).touch()
        os.utime(file, (0, modified))
    assert backend.workspace_modified(name) == 2000


@on_both
def test_an_image_name_cannot_hold_build_steps(make_backend, cloud, site):
    cause = {"modal": "not the name of an image", "daytona": "ImageBuilder"}[site.name]
    with pytest.raises(BackendError, match=cause):
        start_sandbox(make_backend(**{f"{site.name}_image": "debian\nRUN true"}))
    assert cloud.boxes() == []


@on_both
def test_a_slow_start_reports_progress(make_backend, site, monkeypatch):
    backend, messages, reported, run_first = make_backend(), [], threading.Event(), Box.run_first
    monkeypatch.setattr("hermes_tasks.backends.container.PROGRESS_DELAY", 0)
    monkeypatch.setattr(Box, "run_first", lambda *given: reported.wait(TIMEOUT) and run_first(*given))
    start_sandbox(backend, lambda message: (messages.append(message), reported.set()))
    assert messages == [f"Starting a {site.name.title()} sandbox from {Terminal().modal_image}"]


@on_daytona
def test_a_new_sandbox_is_used_and_renewed_before_a_search_finds_it(make_backend, cloud, monkeypatch):
    backend = make_backend(lifetime_seconds=100)
    monkeypatch.setattr("hermes_tasks.backends.daytona.RENEWAL_INTERVAL", 0.01)
    cloud.cause("stale_search")
    with closing(backend.execute(start_sandbox(backend).id, ["cat"])):
        eventually(lambda: len(cloud.boxes()[0].notes()) > 2, "renewals")
    assert cloud.boxes()[0].notes()[0] == {"timeout_seconds": 101}
    eventually(lambda: "renewal" not in [it.name for it in threading.enumerate()], "the renewals to stop")


@on_both
def test_attach_fails_if_the_service_is_down_or_stalls_and_then_works(make_backend, cloud, monkeypatch):
    backend, answers, run = make_backend(), threading.Event(), Box.run
    spec = Spec(secrets.token_hex(16), secrets.token_hex(16), "default", print, "secret", {}, 60)
    with backend.create(spec):
        cloud.cause("unreachable", times=20)
        with pytest.raises(BackendError, match="cannot be reached"):
            backend.attach(spec.id)
        cloud.mend()
        with monkeypatch.context() as patch:
            patch.setattr("hermes_tasks.backends.container.EXECUTE_TIMEOUT", 0.1)
            patch.setattr(Box, "run", lambda *given: answers.wait(TIMEOUT) and run(*given))
            with pytest.raises(BackendError, match="did not answer in time"):
                backend.attach(spec.id)
        answers.set()
        with backend.attach(spec.id):
            eventually(lambda: len(stdio_proxies()) == 2, "the proxy that started too late to be closed")


@on_daytona
def test_another_worker_waits_for_the_search_to_find_a_new_sandbox(make_backend, cloud, monkeypatch):
    spec = start_sandbox(make_backend())
    cloud.cause("stale_search")
    clock = SimpleNamespace(sleep=lambda _: cloud.mend(), monotonic=lambda: 0)
    monkeypatch.setattr("hermes_tasks.backends.daytona.time", clock)
    with closing(make_backend().execute(spec.id, ["echo", "found"])) as command:
        assert command.read() == b"found\n"


@on_both
def test_the_real_sdk_gives_up_on_a_service_that_never_answers(site, monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("MODAL_", "DAYTONA_")):
            monkeypatch.delenv(name)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv(site.address_variable, f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("MODAL_TOKEN_ID", "id")
        monkeypatch.setenv(site.secret_variable, CREDENTIAL)
        monkeypatch.setattr(f"hermes_tasks.backends.{site.name}.PLACE_TIMEOUT", 0.5)
        with pytest.raises(BackendError, match="did not answer in time"):
            backend_named(site.name).place()


@pytest.mark.parametrize("name", SERVICES)
def test_a_missing_extra_is_named(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"hermes_tasks.backends.{name}", raising=False)
    with pytest.raises(BackendError, match=f"needs the module {name} .* its extra '{name}'"):
        backend_named(name)


def test_a_stand_in_fails_when_the_sdk_has_drifted():
    class Sdk:
        def stop(self, *, force=False):
            pass

    def stand_in(**members):
        return stands_for(Sdk)(type("StandIn", (), members))()

    lenient = stand_in(stop=lambda self, **options: options)
    assert lenient.stop(force=True) == {"force": True}
    with pytest.raises(TypeError, match="wait"):
        lenient.stop(wait=True)
    with pytest.raises(AttributeError, match="state"):
        stand_in(state=None)
    with pytest.raises(AssertionError, match="is a method"):
        stand_in(stop=None)
    with pytest.raises(AssertionError, match="no asynchronous twin"):
        stand_in(stop=Twin(lambda self: None))


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", SERVICES)
def test_live(name, request):
    if name not in os.environ.get("HERMES_TASKS_LIVE", "").split(","):
        pytest.skip(f"It costs money, and runs only with HERMES_TASKS_LIVE={name}.")
    site = Site()
    site.pool = {"backends": [name]}
    site.terminal = {"backend": name, "container_memory": 1024, "container_disk": 0, "max_age_seconds": 1800}
    restart_the_worker_and_then_the_sandbox(request.getfixturevalue("fleet"), site, seconds=1200)
