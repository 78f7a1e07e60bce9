"""Many calls at once: how they share workers and connections."""

from concurrent.futures import ThreadPoolExecutor

from support.sessions import APPEND, ONE_AT_A_TIME, Tools, keep_busy, outcome_of, profile, run_until
from support.waiting import TIMEOUT, eventually

TWO_PROFILES = {"flood": {}, "quiet": {}}


def test_a_flood_of_blocking_calls_neither_starves_another_profile_nor_delays_a_cancel(fleet, sleeper):
    fleet.worker(profiles=TWO_PROFILES, pool={"concurrency": 4})
    client = fleet.client()
    known = Tools(client.session("known", profile="quiet"))
    process = known.start(str(sleeper))
    doomed = keep_busy(known.session, sleeper)
    # More than a full pool: some block in sessions that the worker owns, and the rest are for new ones.
    owned = [Tools(client.session(f"owned {number}", profile="flood")) for number in range(10)]
    waits = [{"action": "wait", "session_id": it.start(str(sleeper))} for it in owned]
    flood = [
        it.session.submit("process", wait) for it, wait in zip(owned, waits, strict=True) for _ in range(40)
    ]
    flood += [
        client.session(str(number), profile="flood").submit("terminal", APPEND) for number in range(300)
    ]
    (running,) = fleet.keys("lease:*:calls")
    eventually(lambda: fleet.redis.admin.scard(running) == 10 * 32 + 1, "the flood to block")

    assert Tools(client.session("new", profile="quiet")).sh("echo 1") == "1"
    assert known.process(action="poll", session_id=process).value["status"] == "running"
    for call in (doomed, flood[0], flood[-1]):
        call.cancel()
        assert outcome_of(call) == ("cancelled", "cancelled")
    assert len(fleet.environments()) == 12


def test_a_full_worker_gives_each_profile_an_equal_share_and_no_more(fleet, sleeper):
    fleet.worker(profiles=TWO_PROFILES, pool={"concurrency": 4})
    client = fleet.client()
    first = [keep_busy(client.session(str(number), profile="flood"), sleeper) for number in range(4)]
    second = [keep_busy(client.session(str(number), profile="quiet"), sleeper) for number in range(2)]
    waiting = {name: client.session("more", profile=name).submit("terminal", APPEND) for name in TWO_PROFILES}
    Tools(client.session("0", profile="flood")).sh("true")
    assert [fleet.redis.admin.llen(f"hermes.{name}.local") for name in TWO_PROFILES] == [1, 1]
    second[0].cancel()
    assert outcome_of(waiting["quiet"]) == ("ok", None)
    assert fleet.redis.admin.llen("hermes.flood.local") == 1
    for call in first[:2]:
        call.cancel()
    assert outcome_of(waiting["flood"]) == ("ok", None)


def test_a_new_worker_takes_new_sessions_and_those_whose_environments_have_expired(fleet):
    fleet.beat()
    fleet.worker("old", profiles=profile(lifetime_seconds=1))
    client = fleet.client()
    earlier = [client.session(f"earlier {number}") for number in range(16)]
    assert {call.result(TIMEOUT).worker for call in [it.submit("terminal", APPEND) for it in earlier]} == {
        "old"
    }
    fleet.worker("new", profiles=profile(lifetime_seconds=1))
    eventually(lambda: not fleet.keys("environments"), "them to expire")
    results = [session.call("terminal", {"command": "cat runs"}) for session in earlier]
    assert {(it.worker, it.value["output"]) for it in results} == {("old", "x"), ("new", "x")}
    assert {client.session(str(n)).call("terminal", APPEND).worker for n in range(8)} == {"old", "new"}


def test_one_client_waits_on_a_thousand_calls_with_a_handful_of_connections(fleet):
    fleet.worker(profiles=ONE_AT_A_TIME)
    redis = fleet.redis.admin
    session = fleet.client(fleet.redis.url.replace("hermes:", "spare0:")).session("s")
    run_until(session, fleet.folder / "go", "seq 1000 > lines")

    def read(line):
        return session.call("read_file", {"path": "lines", "offset": line, "limit": 1}).value["content"]

    def connections():
        return sum(client["user"] == "spare0" for client in redis.client_list())

    with ThreadPoolExecutor(1000) as threads:
        reads = [threads.submit(read, line) for line in range(1, 1001)]

        def all_are_waiting():
            assert [it.result() for it in reads if it.done()] == []
            return redis.zcard("hermes:profile:default:waiting") == 1000

        try:
            eventually(all_are_waiting, "all to be waiting", 3 * TIMEOUT)
            while_waiting = connections()
        finally:
            (fleet.folder / "go").touch()
        assert [it.result().strip().rpartition("|")[2] for it in reads] == list(map(str, range(1, 1001)))
    assert max(while_waiting, connections()) <= 5
