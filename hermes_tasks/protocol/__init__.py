"""The protocol between a worker and a guest, and the code that both of them need.

This package is sent to environments with `guest/`, so it too must use only relative imports and the standard
library of Python 3.8. The worker's end of the stream is `environments/guest_connection.py`, and the guest's
end is `guest/connection.py`.

Frames
------
A worker and a guest share one byte stream. It carries frames (`frames.py`), each with a 9-byte header:

    payload length (4 bytes, big-endian) | channel (4 bytes, big-endian) | kind (1 byte)

A message is split into frames of up to 64 KiB on one channel. The kind is 0 for its last frame, and 1 for the
others. Frames of different channels may interleave, so a large message does not delay the others. A message
is a JSON object on one line. Raw bytes may follow it after a newline, and are called its `body`. Bytes inside
the JSON are in base64. A frame of kind 2 is no part of a message: it holds packets of byte channels.

Handshake
---------
A new guest is first sent its bundle, a line of JSON with its sources and settings. It replies with the line
`{}`, or with `{"error": ...}`. Frames follow. Every connection, including one from a worker that attaches to
a running guest, starts with this exchange on channel 0, the control channel:

    worker: {"secret": ..., "protocol": 2, "fencing_token": 7}
    guest:  {"kind": "hello", "refusal": null, "secrets": {...}, "calls": [...], "code_digest": ...}

The guest refuses a wrong secret, another version of the protocol, or a fencing token lower than the latest.
`refusal` then names that field, and the guest closes the stream. An accepted worker replaces the previous
one. Raise `frames.PROTOCOL` for any change to a released protocol, since a guest can outlive its worker.

Requests and replies
--------------------
The worker opens a request by sending it on an unused channel. The guest answers on the same channel with any
number of intermediate messages, and then one final message:

    worker: {"op": "command", "session_ref": ..., "arguments": {"command": "echo hi", ...}}
    guest:  {"kind": "output", "stream": "stdout", "data": "aGkK"}
    guest:  {"kind": "done", "exit_code": 0, "stopped": false, "stdout": {...}, "notices": []}

A final message is `done` with the reply's fields, `failed` with a `code`, a `message` and `details`, or
`stopped` after a cancel. Each has `notices` for the model. A model's code runs next to the guest, so the
worker validates every message, mostly with the models in `environments/replies.py`.

If a session has `env`, the arguments of each of its requests include `session_env`: its variables, and the
secrets among them.

While a request is open, the worker may send two more messages on its channel. `{"op": "cancel"}` asks the
guest to stop, and a final message still follows. `{"op": "reply", ...}` answers an intermediate message.

These are the requests. `guest/handlers.py` maps each to its handler.

    command             Run a shell command and wait for it. Sends `output`, and `output_ended` at the limit.
    exec                Run a command with its input and output on two byte channels, and wait for it.
    background          Start a background process.
    process             List background processes, or poll, wait for, kill or write to one.
    shell               Run bash for a person, with its terminal or a script's output on byte channels.
    program             Run a Python program. Sends output as `command` does, and a `call` for each tool call.
    read                Return a page of a file's lines.
    search              Return a page of matching lines or files.
    load                Return the files that an edit needs, each with a stamp of its version.
    commit              Apply an edit's writes, moves and deletions, if the stamps still match.
    upload              Unpack an archive (`archive.py`) from a byte channel.
    download            Send an archive on a byte channel.
    write_bytes         Replace a file's content with that of an archive from a byte channel.
    read_bytes          Send a file's content as an archive on a byte channel.
    scan_tree           List the workspace or the home folder on a byte channel, with the files that changed.
    restore_tree        Stage the steps from a byte channel, and then apply all of them or none (`trees.py`).
    restore_seen_files  Load the file versions that the previous guest returned from `exit`.
    info                Return the operating system, the Python version and the session's directory.
    shell_state         Return what an approval is bound to: the directory and a digest of the variables.
    export_shells       Return what the sessions have done to their shells, and what kind of home they have.
    import_shells       Take over what `export_shells` returned, and link the folders' earlier paths.
    check_links         Give notices about the earlier paths that the backend could not link either.
    activity            Return how long the environment has been idle.
    executions          List the executions of a call that the worker is taking over.
    workspace           Return whether the workspace is empty.
    secrets             Remember secrets, so that a later worker can mask them too.
    linger              Set how long the guest waits for a new worker after a disconnect.
    listen              Listen on loopback, and connect each client to a service of the worker.
    adopt               Assign a guest from a warm pool to a session.
    close_sessions      Kill the commands of some sessions, and drop their state.
    replace             If idle, run other code in the same process. The worker then attaches again.
    exit                Kill every job, and exit when the stream closes.

Executions
----------
A request that is made for a call has one more field, which lets it outlive its connection:

    "execution": {"id": "<call id>:command:1", "reattach_seconds": 60, "deadline": {...}}

A deadline has `seconds`, a `reason` and `is_paused`, and `{"op": "deadline", ...}` changes it. At the
deadline the guest cancels the request itself. The final message's `stop_reason` is that reason, or the
`reason` of a cancel. A worker on any later connection continues an execution on an unused channel:

    worker: {"op": "attach", "id": ..., "offsets": {"stdout": 120}}
    guest:  {"kind": "attached", "deadline": ..., "stop_reason": null, "has_ended": false}

The messages that the worker lacks follow. For a program these are its `history`, its output and its
unanswered calls. If there is no such execution the guest answers `unknown`, or `abandoned` if it may have
dropped one. The guest keeps a call's executions until some message has the call's id in a list `forget`, or
until the call has had no connection for `reattach_seconds`. The hello lists those that it keeps as `calls`.

Byte channels
-------------
A request can have up to four byte channels (`channels.py`), whose packets travel on the request's channel.
Each is a two-way stream with its own window and half-close. One end is in the guest, and sends the first
packet. The other is in the worker, or in a client to which the worker relays the packets unchanged. A frame
has at most one packet for each byte channel, in order of number, with up to 512 KiB of data in all.

A packet is a 38-byte header and its data. The header has the sender's whole state, so any packet can be lost:

    number (1 byte)   Which of the request's byte channels.
    flags (1)         1: the sender's stream ends after this data. 2: a probe, which must be answered.
    round (4)         The latest `wanted round` that the sender has seen.
    offset (8)        Where the data starts in the sender's stream. Without data, how much has been sent.
    wanted round (4)  A higher one asks the peer to send everything again from `received`.
    received (8)      How much of the peer's stream has arrived. The peer keeps the rest.
    limit (8)         The offset up to which the peer may send. It starts at 128 KiB, and never falls.
    length (4)        The size of the data.

An end that sees a gap in the current round asks for the next round. Nothing is sent again because of a
timeout: the guest probes when a worker attaches, and a client at each heartbeat, and the offsets then reveal
any loss. The guest holds the request's final message until all its bytes are acknowledged. A cancel ends that
wait, and turns a `done` whose bytes may be missing into `stopped`.

The guest can open one byte channel to a service of the worker, on an unused channel from 2**31 up:

    guest:  {"kind": "open", "service": ...}
    worker: {"op": "close"}

Packets go both ways between these two. The worker closes the channel when the service has finished, or at
once if it has no such service or too many such channels. They also end with the connection.

Trees
-----
`scan_tree` and `restore_tree` each have one byte channel, whose records `trees.py` describes. A scan opens no
channel if the environment has no such part, or if a save finds the folder empty. Both requests send
`progress` while they work in silence. To stop a restore, the worker half-closes the channel instead of
cancelling, and the reply's `is_committed` says whether that came too late.

The control channel
-------------------
While any request is open, the worker sends `{"op": "ping"}` and the guest answers `{"kind": "pong"}`. Either
side closes the stream if the other stays silent. That cancels the open requests, except executions.

The guest also sends `{"kind": "event", "type": ...}`. The types `process_started`, `process_matched` and
`process_exited` report on background processes. `guest_error` and `guest_crash` are for the worker's log.

`cpu_ms` is the CPU time of all the commands and programs since the guest started. It is in the final message
of each execution and of `exit`. If it grows between those, an event of the type `cpu_time` has it.
"""
