"""CPU time is counted on every backend. tests/snapshots/test_usage.py has the cases that need only one."""

import pytest

from support.usage import BURN, BurnCounter
from support.waiting import eventually


@pytest.mark.own_environment
def test_a_command_and_a_process_that_runs_until_the_end_are_counted(shared_fleet, open_session):
    tools = open_session()
    tools.sh("true")
    burns = BurnCounter(shared_fleet.gateway, tools.session)
    tools.sh(BURN)
    assert burns.take() == 1
    process = tools.start(f"{BURN}; echo burnt; sleep 600")
    eventually(lambda: "burnt" in tools.process(action="log", session_id=process).value["output"])
    tools.session.close()
    assert burns.take() == 1
