"""`Session.exec` when its worker is killed."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.sessions import profile
from support.waiting import TIMEOUT, eventually

COPY = "echo x >> runs; until [ -e go ]; do dd bs=20000 count=1 status=none; echo .>&2; sleep .02; done; cat"


@pytest.mark.usefixtures("short_leases")
def test_streams_stay_exact_and_timeouts_hold_when_the_worker_is_killed(fleet, sleeper):
    first, session = fleet.worker("first", profiles=profile()), fleet.client().session("s")
    session.info()
    fleet.worker("second", profiles=profile())
    data = random.Random(1).randbytes(12 << 20)
    with ThreadPoolExecutor(3) as threads:
        try:
            copying = threads.submit(session.exec, f"{{ {COPY}; }} 2> >(tee dots >&2); exit 7", data)
            ending = threads.submit(session.exec, "touch in; while [ -e in ]; do sleep .02; done; seq 900000")
            session.exec("until [ -s dots -a -e in ]; do sleep .02; done", timeout=TIMEOUT)
            timing_out = threads.submit(session.exec, f"echo begun; {sleeper}", timeout=2)
            eventually(sleeper.count, "the command to start")
            first.process.kill()
            first.process.wait()

            with pytest.raises(TimeoutError, match="after 2 s") as raised:
                timing_out.result(TIMEOUT)
            assert (raised.value.stdout, sleeper.count()) == (b"begun\n", 0)
            session.exec("touch go; rm in")
            done = copying.result(TIMEOUT)
            assert (done.exit_code, done.stdout == data) == (7, True)
            assert done.stderr == session.exec(["cat", "dots"]).stdout
            assert ending.result(TIMEOUT).stdout == b"".join(b"%d\n" % it for it in range(1, 900_001))
            assert session.exec(["cat", "runs"]).stdout == b"x\n"
        finally:
            session.close()
