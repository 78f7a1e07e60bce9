"""How the command line prints a call's events."""

from datetime import UTC, datetime

from hermes_tasks.cli.printing import EventPrinter
from hermes_tasks.model.events import Finished, Output, Progress
from hermes_tasks.model.result import Result


def test_a_nested_calls_progress_does_not_print_the_output_twice(capsys):
    common = {"time": datetime.now(UTC), "cursor": "1-0"}
    result = Result(status="ok", value={"output": "once\n", "exit_code": 0})
    printer = EventPrinter()
    printer.show(Output(type="output", call_id="c", text="once\n", stream="stdout", **common))
    printer.show(Progress(type="progress", call_id="c.1", message="half done", **common))
    printer.show(Finished(type="finished", call_id="c", result=result, **common))
    assert capsys.readouterr() == ("once\n", "half done\n")
