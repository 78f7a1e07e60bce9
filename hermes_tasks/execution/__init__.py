"""Runs calls in a worker. A call takes this path:

1. `broker/tasks.py`: the Celery task calls `CallRunner.run` with the call's id.
2. `call_runner.py` claims the call's record in Redis.
3. `operations.py` has the function for the record's operation. For a tool call, that is the gate.
4. `gate.py` checks the call, runs the tool and sanitizes its result. A program's calls enter here.
5. `recorder.py` stores the result, with the remaining events and the audit entry.
"""
