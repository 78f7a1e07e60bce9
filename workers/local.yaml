# A pool that runs commands on the worker's own machine.
#   hermes-tasks worker --pool workers/local.yaml --config workers/profiles.yaml
backends: [local]
concurrency: 64   # calls in hand at which a worker stops taking new sessions
