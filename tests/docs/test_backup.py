"""Follow the guides to removing a machine, and to backing up and restoring."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from support.brokers import Redis
from support.machine import end_guests, need
from support.pages import block, output_of
from support.saves import kill, wait_until_saved
from support.sessions import Tools, profile
from support.waiting import eventually


def test_a_new_fleet_continues_from_a_backup_of_a_running_one(fleet, terminal, timings):
    need("rsync")
    timings(save_delay=0, guest_ping_interval=0.05, sweep_interval=0.2, pruning_interval=0.2)
    (terminal.folder / "shared").mkdir()
    store, script = terminal.folder / "shared/store", block("how-to/back-up", "mktemp")
    workers = {"worker-1": fleet.worker("worker-1", state="worker-1", store=store, profiles=profile())}
    fleet.beat()
    client = fleet.client()
    chat, busy = Tools(client.session("chat-42", labels={"user": "u17"})), Tools(client.session("busy"))
    chat.sh("echo first > notes.md")
    chat.session.snapshot("draft")
    chat.sh("echo second > notes.md")
    busy.sh("echo 0 > a; cp a b")
    for tools in (chat, busy):
        wait_until_saved(fleet, tools.session)

    def back_up_twice():
        for _ in range(2):
            subprocess.run(["sh", "-ec", script], env=terminal.env, check=True)

    with ThreadPoolExecutor() as threads:
        backups = threads.submit(back_up_twice)
        while not backups.done():
            busy.sh("echo $RANDOM > c")
            wait_until_saved(fleet, busy.session)
        backups.result()
    assert (terminal.folder / "backups/latest/format").stat().st_nlink == 2

    terminal.env["HERMES_TASKS_BROKER_URL"] = fleet.redis.url
    [printed] = terminal.type(block("how-to/remove-a-machine", "hermes-tasks drain"))
    assert printed.endswith(output_of("how-to/remove-a-machine", "hermes-tasks drain"))
    kill(fleet, workers, "worker-1", with_disk=True)
    shutil.rmtree(store)

    redis = Redis(fleet.folder / "new-redis")
    try:
        with closing(terminal):
            terminal.env["HERMES_TASKS_BROKER_URL"] = redis.url
            terminal.type(block("how-to/back-up", "shared/restored"))
            client = fleet.client(redis.url)
            eventually(lambda: [it.id for it in client.sessions(labels={"user": "u17"})] == ["chat-42"], "it")
            notes, snapshots = terminal.type(block("how-to/back-up", "cat notes.md"))
            assert (notes.strip(), "draft" in snapshots) == ("second", True)
            chat = Tools(client.session("chat-42"))
            chat.session.restore("draft")
            assert (chat.sh("cat notes.md"), Tools(client.session("busy")).sh("cat a b")) == ("first", "0\n0")
    finally:
        end_guests(terminal.folder.glob("*/guests/*/*/pid"))
        redis.stop()
