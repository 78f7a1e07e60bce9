"""Code mode: the tools that run a model's program, which can itself call other tools.

`python.py` is `execute_code`, which runs in the session's environment. `javascript.py` is `run_code`, which
runs in a confined process on the worker's machine. `nested.py` passes the calls of both through the gate.
"""
