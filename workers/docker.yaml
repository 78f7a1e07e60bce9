# A pool that runs each session in a container, on the daemon in DOCKER_HOST.
#   hermes-tasks worker --pool workers/docker.yaml --config workers/profiles.yaml
backends: [docker]
concurrency: 64

# A policy wins over every profile and session. For profiles that others write, start from this one:
#
# policy:
#   terminal:
#     docker_volumes: []
#     docker_extra_args: []
#     container_memory: 2048
