"""A gateway that has a Celery application of its own, in the same process as our client and on our Redis."""

import subprocess
import sys

from support.services import clean_environment

GATEWAY = """
import os, threading
from celery import Celery, current_app, shared_task, signals
from celery.contrib.testing.worker import start_worker

url = os.environ["URL"]
own = Celery("gateway", broker=url, backend=url, set_as_current=True)
own.conf.update(worker_send_task_events=True, broker_transport_options={"polling_interval": 0.1})
go_on, published, stopped = threading.Event(), [], []
signals.before_task_publish.connect(lambda sender, **_: published.append(sender), weak=False)
signals.worker_shutting_down.connect(lambda **_: stopped.append(1), weak=False)

@own.task(name="call_tool")  # the name of one of ours
def same_name(text):
    go_on.wait(60)
    return text.upper()

@shared_task(name="shared")
def shared():
    pass

def state():
    return current_app._get_current_object(), dict(own.conf), sorted(own.tasks), dict(os.environ)

with start_worker(own, pool="threads", concurrency=2, perform_ping_check=False, hostname="own@gateway"):
    task = same_name.delay("its own")
    before = state()

    from hermes_tasks import Client
    from hermes_tasks.broker.app import make_app
    from hermes_tasks.model.address import BrokerAddress

    for client in (Client(os.environ["OUR_URL"]), Client.embedded()):
        with client:
            session = client.session("s")
            assert session.call("terminal", {"command": "echo ours"}).value["output"] == "ours"
            call = session.submit("terminal", {"command": "sleep 300"})
            call.cancel()
            assert call.result(30).status == "cancelled"
            session.close()
    ours = make_app(BrokerAddress.parse(os.environ["OUR_URL"], "hermes"))
    assert list(ours.control.inspect(timeout=30, limit=1).registered()) == ["hermes@w"]
    ours.control.revoke(task.id, terminate=True)
    ours.control.shutdown()

    inspect = own.control.inspect(["own@gateway"], timeout=30)
    assert inspect.revoked() == {"own@gateway": []}
    assert list(own.control.inspect(timeout=0.5).ping() or ["own@gateway"]) == ["own@gateway"]
    go_on.set()
    assert task.get(30) == "ITS OWN"
    assert same_name.delay("and more").get(30) == "AND MORE"
    assert inspect.stats()["own@gateway"]["total"] == {"call_tool": 2}
    assert (state(), published, stopped) == (before, ["call_tool"] * 2, [])
"""


def test_the_gateways_tasks_worker_and_settings_are_undisturbed(fleet):
    worker = fleet.worker("w")
    env = clean_environment(URL=fleet.redis.url.replace("//hermes:", "//tester:"), OUR_URL=fleet.redis.url)
    ran = subprocess.run(
        [sys.executable, "-c", GATEWAY], env=env, capture_output=True, text=True, timeout=120, check=False
    )
    assert ran.returncode == 0, ran.stderr
    assert worker.process.wait(30) == 0
