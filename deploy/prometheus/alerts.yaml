# Alert rules for one fleet, whose workers are scraped as the job `hermes-tasks`.
# Every worker reports the broker's figures, so those are joined with max and not with sum.
groups:
  - name: hermes-tasks
    rules:
      - alert: HermesTasksNoWorkers
        expr: absent(hermes_tasks_concurrency)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker answers.

      - alert: HermesTasksWorkerDown
        expr: up{job="hermes-tasks"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The worker at {{ $labels.instance }} does not answer.

      - alert: HermesTasksBrokerUnreachable
        expr: hermes_tasks_broker_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The worker at {{ $labels.instance }} cannot reach Redis, and starts no call.

      - alert: HermesTasksBrokerNearlyFull
        expr: max(hermes_tasks_broker_memory_ratio) > 0.85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis is at {{ $value | humanizePercentage }} of its maxmemory, past which it refuses new calls.

      - alert: HermesTasksBeatMissing
        expr: min(hermes_tasks_beat_age_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Beat is not running, so idle environments do not expire.

      - alert: HermesTasksStoreUnusable
        expr: hermes_tasks_store_state{state=~"down|full"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The store of the worker at {{ $labels.instance }} is {{ $labels.state }}, so saves fail.

      - alert: HermesTasksStoreSlow
        expr: |
          max by (instance) (avg_over_time(hermes_tasks_store_state{state="up"}[10m])) < 0.5
          unless on (instance) hermes_tasks_store_state{state=~"down|full"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The store of the worker at {{ $labels.instance }} is often slow, or keeps failing.

      - alert: HermesTasksStoreDamaged
        expr: max(hermes_tasks_store_damaged_objects) > 0
        labels: {severity: warning}
        annotations:
          summary: Objects in a store are damaged or missing. `hermes-tasks status` names them.

      - alert: HermesTasksStoreNotPruned
        expr: max(hermes_tasks_store_pruning_age_seconds) > 3 * 3600
        labels: {severity: warning}
        annotations:
          summary: A store has not been pruned for 3 hours, so deleted data stays in it.

      - alert: HermesTasksWorkspacesUnsaved
        expr: hermes_tasks_oldest_unsaved_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The worker at {{ $labels.instance }} has had the only copy of some changes for over 10 minutes.

      - alert: HermesTasksQueueBacklog
        expr: max by (profile, backend) (hermes_tasks_queue_depth) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: New sessions of {{ $labels.profile }} wait for a worker with room. Add {{ $labels.backend }} workers.

      - alert: HermesTasksWorkerNotReading
        expr: hermes_tasks_own_queue_depth > 20
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The worker at {{ $labels.instance }} is not keeping up with its own sessions' calls.

      - alert: HermesTasksSlowStarts
        expr: histogram_quantile(0.95, sum by (profile, le) (rate(hermes_tasks_queue_wait_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the calls of {{ $labels.profile }} wait more than 10 s to start.

      - alert: HermesTasksCallsLost
        expr: |
          max by (profile, code) (
            increase(hermes_tasks_fleet_failures_total{code=~"worker_lost|environment_lost|broker_reset"}[10m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: Calls of {{ $labels.profile }} ended as {{ $labels.code }}, and their outcome is unknown.

      - alert: HermesTasksCallsNotRun
        expr: |
          max by (profile, code) (
            increase(hermes_tasks_fleet_failures_total{code!~"worker_lost|environment_lost|broker_reset"}[5m])
          ) > 0
        for: 6m
        labels: {severity: critical}
        annotations:
          summary: Calls of {{ $labels.profile }} keep failing as {{ $labels.code }}.

      - alert: HermesTasksApprovalsUnanswered
        expr: sum by (profile) (increase(hermes_tasks_approvals_total{answer="timeout"}[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: Nobody answers the requests for approval of {{ $labels.profile }}.

      - alert: HermesTasksToolSourceDown
        expr: max by (profile, toolset) (hermes_tasks_tool_source_state{state="down"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.toolset }} of {{ $labels.profile }} is down. `hermes-tasks status` says why."
