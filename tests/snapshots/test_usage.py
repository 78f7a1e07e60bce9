"""A session's CPU time, through new environments and changes of worker."""

from support.sessions import Tools, profile
from support.usage import BURN, BURN_CODE, BURN_SECONDS, BurnCounter, info_of
from support.waiting import TIMEOUT, eventually, output_until


def test_every_kind_of_process_is_counted_once(fleet, tmp_path):
    first = fleet.worker("first", profiles=profile(confine=False))
    client = fleet.client()
    session = client.session("s")
    tools, child = Tools(session), Tools(session.delegate("child"))
    tools.run("pass")
    burns = BurnCounter(client, session)

    child.run(BURN_CODE)
    assert burns.take() == 1
    assert session.exec(f"({BURN} &) | cat").exit_code == 0  # its parent has left it
    assert burns.take() == 1
    tools.process(action="wait", session_id=tools.start(BURN))
    assert burns.take() == 1
    cancelled = session.submit("terminal", {"command": f"{BURN}; echo burnt; sleep 600"})
    output_until(cancelled, "burnt")
    cancelled.cancel()
    cancelled.result(TIMEOUT)
    assert burns.take() == 1
    child.start(f"{BURN}; touch burnt; sleep 600")
    tools.sh("until [ -e burnt ]; do sleep 0.2; done")
    child.session.close()  # this kills the process together with its subreaper
    tools.sh("true")
    assert burns.take() == 1

    # The guest reports this one by itself, and again to the worker that takes the call over.
    cue = tmp_path / "cue"
    running = session.submit("terminal", {"command": f"{BURN}; until [ -e {cue} ]; do sleep 1; done; {BURN}"})
    fleet.worker("second", profiles=profile(confine=False))
    assert eventually(burns.take, "the guest's report") == 1
    first.stop()
    cue.touch()
    assert (running.result(TIMEOUT).worker, burns.take()) == ("second", 1)

    session.close()
    session = client.session("s")
    Tools(session).sh(BURN)
    assert burns.take() == 1

    for ending, status in (("return 1", "ok"), ("throw 1", "error")):
        before = info_of(client, session).usage.cpu_seconds
        code = f"for (let n = 0; n < 1e7; n++) {{}} {ending}"
        assert session.call("run_code", {"code": code}).status == status
        assert info_of(client, session).usage.cpu_seconds > before + BURN_SECONDS / 20
