"""The worker's bookkeeping for a call that changes workers."""

import random
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from hermes_tasks.codemode.program_calls import ProgramCalls
from hermes_tasks.common.cancellation import CancelScope
from hermes_tasks.common.payload import Payload
from hermes_tasks.environments.executions import CallExecutions
from hermes_tasks.environments.replies import ProtocolError
from hermes_tasks.execution.active_calls import ActiveCalls
from hermes_tasks.execution.checkpoints import NestedCallLog
from hermes_tasks.execution.outbox import Outbox
from hermes_tasks.execution.proposals import ProposalBuffer
from hermes_tasks.execution.takeover import CallHistory
from hermes_tasks.masking.masker import Masker
from hermes_tasks.model.result import CallFailedError, Result
from hermes_tasks.tools.nested_tracker import NestedCallTracker
from hermes_tasks.tools.partial_reads import PartialReads
from hermes_tasks.worker.handover import Handover

WORKERS_SECRET = "a-secret-of-the-worker-0123456789"
ENTRY = {"id": "call.1", "tool": "read_file", "decision": "allow", "status": "ok", "duration": 0.5}


@pytest.mark.parametrize("seed", range(20))
def test_live_output_continues_after_what_is_stored_however_it_is_split(seed):
    chance = random.Random(seed)
    text = "".join(chance.choices("aé😀\n", k=200))
    stored, cuts = chance.randrange(201), sorted(chance.choices(range(201), k=5))
    outbox = Outbox()
    outbox.skip_output({"stdout": stored, "stderr": 0})
    for start, end in zip([0, *cuts], [*cuts, 200], strict=True):
        outbox.add_event("output", {"stream": "stdout", "text": text[start:end]})
    assert [(it.start, it.text) for it in outbox.batch()] == (
        [(stored, text[stored:])] if stored < 200 else []
    )
    assert outbox.remainder().has_all_output == (stored == 0)


def new_program(cleanup, key="key"):
    recorder = SimpleNamespace(record=lambda *_, **__: None)
    mask = Masker({WORKERS_SECRET: "TOKEN"}).for_session("session")
    log = NestedCallLog(recorder, ProposalBuffer(recorder, cleanup), key)
    return log, SimpleNamespace(mask=mask, partial_reads=PartialReads(), cancel_scope=CancelScope())


def test_a_checkpoint_carries_what_the_program_has_read_and_none_of_the_workers_secrets():
    with ExitStack() as cleanup:
        (first, before), (second, after) = new_program(cleanup), new_program(cleanup)
        before.mask.for_program()(f"postgres://app:correct-horse@db/app {WORKERS_SECRET}")
        before.partial_reads.record("/big", 9, has_cut_lines=False, is_truncated=True, wants_all=True)
        first.add(ENTRY)
        checkpoint = first.build_checkpoint(before, "call.1").read() + b"\n"
        assert WORKERS_SECRET.encode() not in checkpoint

        second.restore(after, Payload(checkpoint * 2))
        assert second.receipts() == first.receipts()
        assert "correct-horse" not in after.mask("It is correct-horse.")
        with pytest.raises(CallFailedError, match="read only part"):
            after.partial_reads.check("big", "/big", 9)

        stranger, _ = new_program(cleanup, key="another call's key")
        for log, forged in ((second, checkpoint.replace(b"allow", b"deny")), (stranger, checkpoint)):
            with pytest.raises(ProtocolError):
                log.restore(after, Payload(forged))


def test_a_program_is_frozen_only_between_the_calls_that_run_in_the_worker():
    tracker, asking = NestedCallTracker(), CancelScope()
    assert tracker.begin(1, runs_in_worker=True)
    assert tracker.begin(2, runs_in_worker=True)
    tracker.watch(2, asking)
    with asking.pause_deadlines():
        assert not tracker.freeze()
        assert tracker.begin(3, runs_in_worker=False)
        tracker.end(1)
        assert not tracker.begin(4, runs_in_worker=True)
    assert (tracker.freeze(), tracker.last_started) == (True, 3)


def test_a_worker_that_hands_on_an_inherited_program_does_not_vouch_for_earlier_calls():
    tracker = NestedCallTracker(None, ["call.4"])
    assert tracker.last_started is None
    tracker.note_audited(["call", "call.5"])
    tracker.inherit(2)  # a guest that understates its count
    tracker.begin(1, runs_in_worker=False)
    assert tracker.last_started == 5
    assert [tracker.may_have_started(f"call.{it}") for it in (3, 4, 5, 6)] == [True, False, True, False]


def test_an_inherited_call_is_cancelled_only_once_it_has_attached_and_may_not_take_another_course():
    executions, outer = CallExecutions(["call:load:1", "call:commit:1"]), CancelScope()
    outer.cancel("requested")
    with executions.defer_cancellation("call", outer) as scope:

        def send(name):
            request = SimpleNamespace(name=name, cancel_scope=scope, is_inherited=False, send=lambda _: None)
            executions.send("call", request, None)
            return request.is_inherited, scope.reason

        assert send("load") == (True, None)
        with pytest.raises(CallFailedError, match="outcome is unknown"):
            send("load")
        assert send("commit") == (True, "requested")


def test_a_reply_is_kept_until_the_guest_has_it_however_many_it_had_from_earlier_workers():
    def call(number, replies_received):
        fields = {"number": number, "tool": "terminal", "replies_received": replies_received}
        calls.on_call({**fields, "body": Payload(b"{}")}, SimpleNamespace(send=lambda _: None))

    replies, sent_again = {}, []
    with ExitStack() as cleanup:
        log, program = new_program(cleanup)
        vars(program).update(id="call", checkpoints=log, nested_calls=NestedCallTracker(None))
        nested = SimpleNamespace(count=0, held_bytes=0, start=lambda *it: replies.update({it[3]: it[2]}))
        calls = ProgramCalls(program, nested)
        calls.on_history({"last_sent": 5, "replies_received": 5, "seconds": 1, "body": Payload(b"")})
        for number in (6, 7):
            call(number, replies_received=5)
            replies[number](Result(status="ok"))
        call(8, replies_received=6)
        calls.on_attached(SimpleNamespace(send=sent_again.append))
    assert [it["number"] for it in sent_again] == [7]


def test_a_program_goes_on_while_another_of_its_session_cannot_be_handed_over_yet():
    active_calls = ActiveCalls()
    idle, busy = active_calls.histories["idle"], active_calls.histories["busy"] = CallHistory(), CallHistory()
    busy.nested_calls.begin(1, runs_in_worker=True)
    Handover(None, str, active_calls)._hand_over(["idle", "busy"], at_once=False)
    assert idle.nested_calls.begin(1, runs_in_worker=False)
    busy.nested_calls.end(1)
    assert not busy.nested_calls.begin(2, runs_in_worker=True)
