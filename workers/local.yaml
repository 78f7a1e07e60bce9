# A pool that runs commands on the worker's own machine, each session in a sandbox. It needs bubblewrap.
#   hermes-tasks worker --pool workers/local.yaml --config workers/profiles.yaml
backends: [local]
concurrency: 64      # calls in hand at which a worker is full
grace_seconds: 180   # how long a stop waits for the calls that no other worker can take over

policy:              # wins over every profile and session
  terminal:
    confine: true
