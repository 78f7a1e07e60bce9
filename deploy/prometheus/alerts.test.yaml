# promtool test rules alerts.test.yaml
# Each alert is quiet at the first time, and fires at the second.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: 'hermes_tasks_concurrency{instance="a"}'
        values: 64x5 stale
    alert_rule_test:
      - {alertname: HermesTasksNoWorkers, eval_time: 7m}
      - alertname: HermesTasksNoWorkers
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No worker answers.

  - interval: 1m
    input_series:
      - series: 'up{job="hermes-tasks",instance="a"}'
        values: 1 0x10
      - series: 'up{job="other",instance="b"}'
        values: 0x10
    alert_rule_test:
      - {alertname: HermesTasksWorkerDown, eval_time: 4m}
      - alertname: HermesTasksWorkerDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: hermes-tasks, instance: a}
            exp_annotations:
              summary: The worker at a does not answer.

  - interval: 1m
    input_series:
      - series: 'hermes_tasks_broker_up{instance="a"}'
        values: 1 0 1 0 0 0
    alert_rule_test:
      - {alertname: HermesTasksBrokerUnreachable, eval_time: 2m}
      - alertname: HermesTasksBrokerUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: The worker at a cannot reach Redis, and starts no call.

  - interval: 1m
    input_series:
      - series: 'hermes_tasks_broker_memory_ratio{instance="a"}'
        values: 0.5x10 0.9x10
      - series: 'hermes_tasks_broker_memory_ratio{instance="b"}'
        values: 0.5x10 0.9x10
    alert_rule_test:
      - {alertname: HermesTasksBrokerNearlyFull, eval_time: 10m}
      - alertname: HermesTasksBrokerNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Redis is at 90% of its maxmemory, past which it refuses new calls.

  - interval: 1m
    input_series:
      - series: 'hermes_tasks_beat_age_seconds{instance="a"}'
        values: 2x10 60+60x10
    alert_rule_test:
      - {alertname: HermesTasksBeatMissing, eval_time: 10m}
      - alertname: HermesTasksBeatMissing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Beat is not running, so idle environments do not expire.

  - interval: 1m
    input_series:
      - series: 'hermes_tasks_queue_depth{instance="a",profile="p",backend="ssh"}'
        values: 9 9 9 0 9x10
      - series: 'hermes_tasks_queue_depth{instance="b",profile="p",backend="ssh"}'
        values: 9 9 9 0 9x10
    alert_rule_test:
      - {alertname: HermesTasksQueueBacklog, eval_time: 6m}
      - alertname: HermesTasksQueueBacklog
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, profile: p, backend: ssh}
            exp_annotations:
              summary: New sessions of p wait for a worker with room. Add ssh workers.

  - interval: 1m
    input_series:
      - series: 'hermes_tasks_own_queue_depth{instance="a"}'
        values: 1x5 30+30x5
    alert_rule_test:
      - {alertname: HermesTasksWorkerNotReading, eval_time: 5m}
      - alertname: HermesTasksWorkerNotReading
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: The worker at a is not keeping up with its own sessions' calls.

  - interval: 1m
    input_series:
      - series: 'hermes_tasks_queue_wait_seconds_bucket{profile="p",le="10.0"}'
        values: 0+10x20 205+5x20
      - series: 'hermes_tasks_queue_wait_seconds_bucket{profile="p",le="30.0"}'
        values: 0+10x41
      - series: 'hermes_tasks_queue_wait_seconds_bucket{profile="p",le="+Inf"}'
        values: 0+10x41
    alert_rule_test:
      - {alertname: HermesTasksSlowStarts, eval_time: 20m}
      - alertname: HermesTasksSlowStarts
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, profile: p}
            exp_annotations:
              summary: Over 5% of the calls of p wait more than 10 s to start.

  - interval: 1m
    input_series:
      - series: 'hermes_tasks_fleet_failures_total{profile="p",code="worker_lost"}'
        values: 7x5 8x5
      - series: 'hermes_tasks_fleet_failures_total{profile="p",code="overloaded"}'
        values: 0+1x11
    alert_rule_test:
      - {alertname: HermesTasksCallsLost, eval_time: 5m}
      - alertname: HermesTasksCallsLost
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, profile: p, code: worker_lost}
            exp_annotations:
              summary: Calls of p ended as worker_lost, and their outcome is unknown.

  - interval: 1m
    input_series:
      - series: 'hermes_tasks_fleet_failures_total{profile="p",code="no_worker"}'
        values: 0 1x10 2+1x10
    alert_rule_test:
      - {alertname: HermesTasksCallsNotRun, eval_time: 6m}
      - alertname: HermesTasksCallsNotRun
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, profile: p, code: no_worker}
            exp_annotations:
              summary: Calls of p keep failing as no_worker.

  - interval: 1m
    input_series:
      - series: 'hermes_tasks_approvals_total{profile="p",answer="timeout"}'
        values: 0 1x10 4x5
      - series: 'hermes_tasks_approvals_total{profile="p",answer="deny"}'
        values: 0+1x17
    alert_rule_test:
      - {alertname: HermesTasksApprovalsUnanswered, eval_time: 10m}
      - alertname: HermesTasksApprovalsUnanswered
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, profile: p}
            exp_annotations:
              summary: Nobody answers the requests for approval of p.

  - interval: 1m
    input_series:
      - series: 'hermes_tasks_tool_source_state{profile="p",toolset="mcp-bank",state="down"}'
        values: 0x5 1x10
      - series: 'hermes_tasks_tool_source_state{profile="p",toolset="mcp-bank",state="up"}'
        values: 1x5 0x10
    alert_rule_test:
      - {alertname: HermesTasksToolSourceDown, eval_time: 8m}
      - alertname: HermesTasksToolSourceDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, profile: p, toolset: mcp-bank}
            exp_annotations:
              summary: mcp-bank of p is down. `hermes-tasks status` says why.

  - interval: 1m
    input_series:
      - series: 'hermes_tasks_store_state{instance="a",state="up"}'
        values: 1x4 0x25
      - series: 'hermes_tasks_store_state{instance="a",state="full"}'
        values: 0x4 1x25
      - series: 'hermes_tasks_store_state{instance="b",state="up"}'
        values: 1x4 0x25
      - series: 'hermes_tasks_store_state{instance="b",state="slow"}'
        values: 0x4 1x25
      - series: 'hermes_tasks_oldest_unsaved_seconds{instance="a"}'
        values: 0x4 0+60x25
      - series: 'hermes_tasks_oldest_unsaved_seconds{instance="b"}'
        values: 60x30
    alert_rule_test:
      - {alertname: HermesTasksStoreUnusable, eval_time: 6m}
      - alertname: HermesTasksStoreUnusable
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, state: full}
            exp_annotations:
              summary: The store of the worker at a is full, so saves fail.
      - {alertname: HermesTasksStoreSlow, eval_time: 15m}
      - alertname: HermesTasksStoreSlow
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations:
              summary: The store of the worker at b is often slow, or keeps failing.
      - {alertname: HermesTasksWorkspacesUnsaved, eval_time: 18m}
      - alertname: HermesTasksWorkspacesUnsaved
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The worker at a has had the only copy of some changes for over 10 minutes.

  - interval: 1m
    input_series:
      - series: 'hermes_tasks_store_damaged_objects{instance="a"}'
        values: 0x4 2x5
      - series: 'hermes_tasks_store_pruning_age_seconds{instance="a"}'
        values: 10500+60x10
    alert_rule_test:
      - {alertname: HermesTasksStoreDamaged, eval_time: 3m}
      - alertname: HermesTasksStoreDamaged
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Objects in a store are damaged or missing. `hermes-tasks status` names them.
      - {alertname: HermesTasksStoreNotPruned, eval_time: 3m}
      - alertname: HermesTasksStoreNotPruned
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A store has not been pruned for 3 hours, so deleted data stays in it.
