"""How long leases last and how long the processes of a fleet wait for each other, in seconds.

Clients, workers and the Lua scripts all read these values, and a fleet is only correct if they agree. They
are therefore not settings. Tests shorten them for a whole fleet with the fixture `timings`. A timeout that
concerns one backend or one tool is a constant in that module instead.
"""

import json
import os
from dataclasses import dataclass

OVERRIDES_VARIABLE = "HERMES_TASKS_TEST_TIMINGS"


@dataclass(slots=True)
class Timings:
    """The fleet's lease and waiting times. Read one when it is needed, and keep no copy."""

    # Leases and locks

    lease: float = 5
    """A worker that has not renewed its lease for this long is dead."""
    heartbeat_interval: float = 1
    """How often a worker renews its lease."""
    heartbeat_stuck: float = 30
    """A worker that has not even tried to renew its lease for this long is unhealthy."""
    lock: float = 5
    """A session's lock expires if its holder does not renew it for this long."""
    lock_renewal_interval: float = 1

    # Redis

    reply_timeout: float = 5
    """How long a command waits for Redis to reply."""
    submit_timeout: float = 10
    """Redis refuses a call that reaches it this long after the client began to send it."""
    outage_timeout: float = 45
    """How long anything that is able to give up waits for Redis to come back."""
    outage_gap: float = 3
    """If no script has checked for dead workers for this long, Redis itself may have been away."""

    # Calls that wait for a worker

    result_poll_interval: float = 1
    """How often a waiting client reads its call's state, in case it has missed a notification."""
    recheck_interval: float = 1
    """How often a queued call's route is checked again."""
    max_recheck_interval: float = 30
    """The same for a call that has no queue yet, whose checks slow down to this."""
    resend_after: float = 2
    """A queued call's Celery message is sent again after this long, if it has gone missing."""
    no_worker_timeout: float = 5
    """How long a call waits when no worker serves its profile."""
    unreachable_timeout: float = 30
    """How long a call waits when no worker reaches its session's files."""
    workspace_report_timeout: float = 30
    """How long a call waits for a worker to list the workspaces at a place, or to measure one."""
    close_timeout: float = 30
    """How long a client waits for the workers to close a session, or to remove its files."""

    # Running calls

    handover_interval: float = 0.2
    """How often a stopping worker looks for calls that another worker can take over."""
    approval_poll_interval: float = 1
    """How often a worker checks for an answer, and a client for requests, if no notification comes."""
    channel_heartbeat_interval: float = 1
    """How often the client and the worker of a call with byte channels show that they are still there."""

    # The snapshot store

    store_timeout: float = 15
    """How long a small request to the store may take, with its retries."""
    store_probe_interval: float = 15
    """How often a worker checks that it can write to and read from a shared store."""
    store_slow_after: float = 3
    """A store is slow if such a check takes longer than this."""
    pruning_interval: float = 600
    """How often one of a store's workers prunes its records, and takes a collection further."""
    collection_grace: float = 7200
    """How long unused chunks stay condemned before they are removed. A save may take this long."""

    # Environments and gateway tools

    sweep_interval: float = 2
    """How often beat asks the workers to end expired environments."""
    abandoned_after: float = 60
    """An expired environment that no worker has ended for this long is forgotten."""
    guest_handshake_timeout: float = 10
    """How long a worker waits for a guest's hello."""
    guest_ping_interval: float = 1
    """How often a worker pings each guest that has open requests."""
    guest_silence_timeout: float = 10
    """A guest that hears nothing from its worker for this long closes the connection."""
    reconnect_interval: float = 0.5
    """How often a worker tries to reach a guest again, while a call waits for that."""
    guest_stop_timeout: float = 10
    """How long a worker waits for a guest to stop a cancelled request, or to answer a quick one."""
    gateway_offer_interval: float = 0.25
    """How often a worker announces a gateway call that no client has claimed yet."""
    gateway_heartbeat_interval: float = 1
    """How often a client shows that it is still running a gateway tool."""
    gateway_silence_timeout: float = 10
    """A gateway tool's call is lost if its client has been silent for this long."""

    # Saves

    save_delay: float = 2
    """A workspace is saved once its calls have paused for this long."""
    save_interval: float = 30
    """How often it is saved while its calls do not pause, or while jobs run."""
    save_retry_interval: float = 5
    """A save that has failed is tried again after this long."""
    copy_survey_interval: float = 5
    """How often a worker looks for copies without an environment that are to be saved or evicted."""
    drain_stall_timeout: float = 60
    """A drain that is past its timeout is abandoned if it makes no progress for this long."""
    head_timeout: float = 2
    """How long a call whose files are local waits for an answer from the snapshot store."""
    last_save_timeout: float = 20
    """How long an environment's end waits for its last save, if the files stay where they are."""


TIMINGS = Timings(**json.loads(os.environ.get(OVERRIDES_VARIABLE, "{}")))
