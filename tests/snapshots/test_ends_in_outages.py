"""What an environment could not save at its end, because the store was away, is not lost afterwards."""

from support.placement import visit
from support.saves import wait_until_saved
from support.sessions import Tools, run_until
from support.waiting import eventually


def test_unsaved_copies_are_used_and_then_saved_before_their_worker_stops(fleet, timings):
    timings(copy_survey_interval=600, save_delay=0.1, guest_ping_interval=0.1)
    store, away, go = (fleet.folder / it for it in ("store", "away", "go"))
    first, client = fleet.worker("one", state="one", store=store), fleet.client()
    changes = {"waiting": "echo new > a", "idle": "echo new > a", "emptied": "rm a", "reused": "rm a"}
    sessions = {name: client.session(name) for name in changes}
    for session in sessions.values():
        Tools(session).sh("echo old > a")
        wait_until_saved(fleet, session)
    running = run_until(client.session("busy"), go)  # which keeps the worker from exiting
    store.rename(away)
    for name, command in changes.items():
        visit(client, name, command)
    away.rename(store)
    fleet.worker("two", state="two", store=store)

    def read(name):
        result = visit(client, name, "cat a 2> /dev/null")
        assert "missing" not in str(result.notices)
        return result.worker, result.value["output"]

    assert read("reused") == ("one", "")
    first.process.terminate()
    eventually(lambda: "Stopping once" in first.log, "the stop to begin")
    assert read("waiting") == ("two", "new")
    go.touch()
    assert (running.result(30).status, first.process.wait(30)) == ("ok", 0)
    assert [read("idle"), read("emptied")] == [("two", "new"), ("two", "")]
