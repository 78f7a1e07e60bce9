"""What an environment could not save at its end, because the store was away, is not lost afterwards."""

from support.placement import visit
from support.sessions import run_until
from support.waiting import eventually


def test_a_stopping_worker_saves_the_copies_of_ended_environments(fleet, timings):
    timings(copy_survey_interval=600)
    store, away, go = (fleet.folder / it for it in ("store", "away", "go"))
    first, client = fleet.worker("one", state="one", store=store), fleet.client()
    for name in ("waiting", "idle"):
        visit(client, name, "echo old > a")
    running = run_until(client.session("busy"), go)  # which keeps the worker from exiting
    store.rename(away)
    for name in ("waiting", "idle"):
        visit(client, name, "echo new > a")
    away.rename(store)
    fleet.worker("two", state="two", store=store)

    first.process.terminate()
    eventually(lambda: "Stopping once" in first.log, "the stop to begin")
    results = [visit(client, "waiting", "cat a")]
    go.touch()
    assert (running.result(30).status, first.process.wait(30)) == ("ok", 0)
    results.append(visit(client, "idle", "cat a"))
    assert [(it.worker, it.value["output"]) for it in results] == [("two", "new")] * 2
    assert [it.notices for it in results if "missing" in str(it.notices)] == []
