"""The guest: the program that runs inside an environment and carries out a worker's requests.

The guest is sent to the environment as source, together with `protocol/`, which describes the requests. It
must therefore use only relative imports and the standard library of Python 3.8. Imports that are needed only
for annotations go under a local `TYPE_CHECKING = False`, because importing `typing` would slow every start.

The guest has one thread, which makes forking safe. Anything that may take long runs in a child process.

A guest starts in `bootstrap.py` (or `stdio_proxy.py`, over SSH), which runs `loader.py`, which calls
`main.py`. A foreground `terminal` call then takes this path:

1. `connection.py` decodes the `command` request, and looks up its handler in the table in `handlers.py`.
2. `commands.py` builds a bash command line from the session's state (`sessions.py`, `shell_state.py`).
3. `job_runner.py` passes the job to an idle subreaper process (`subreaper.py`), which starts bash.
4. `capture.py` collects the output, and streams it to the worker in `output` messages.
5. The subreaper reports the exit to `job_runner.py`, and `foreground.py` waits for the last output.
6. `on_end` in `commands.py` keeps the shell's new state, and `foreground.send_result` calls `Request.done`
   (`requests.py`), which sends the reply on the request's channel.
"""
