# A pool that runs commands on other hosts, over SSH.
#   BUILD_HOST=build1 hermes-tasks worker --pool workers/ssh.yaml --config workers/profiles.yaml
backends: [ssh]
concurrency: 64

# A policy wins over every profile and session. To refuse hosts that are not in known_hosts:
#
# policy:
#   terminal:
#     ssh_host_key_policy: strict
