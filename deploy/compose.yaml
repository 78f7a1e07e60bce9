# A fleet on one machine. docs/deploying.md says how to make the .env that it needs.
name: hermes-tasks

x-service: &service
  image: hermes-tasks
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  depends_on:
    redis: {condition: service_healthy}

x-variables: &variables
  HERMES_TASKS_BROKER_URL: redis://worker:${WORKER_PASSWORD:?see docs/deploying.md}@redis:6379/0
  HERMES_TASKS_CONFIG: /etc/hermes-tasks/profiles.yaml
  HERMES_TASKS_LOG_FORMAT: json
  HERMES_TASKS_MONITOR: 0.0.0.0:9464
  HERMES_TASKS_STORE: /mnt/hermes-tasks/store

x-worker: &worker
  <<: *service
  environment: *variables
  stop_grace_period: 195s   # the pools' grace_seconds, and 15 more
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as it; it.urlopen('http://127.0.0.1:9464/readyz')"]
    interval: 10s
    start_period: 30s

services:
  redis:
    image: ${REDIS_IMAGE:-redis:7.4}
    user: redis
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    environment:
      GATEWAY_PASSWORD: ${GATEWAY_PASSWORD:?see docs/deploying.md}
      WORKER_PASSWORD: ${WORKER_PASSWORD:?see docs/deploying.md}
      FLOWER_PASSWORD: ${FLOWER_PASSWORD:?see docs/deploying.md}
    entrypoint:
      - sh
      - -ec
      - |
        umask 077   # its files hold calls' arguments and results
        chmod -R go= /data
        cp /etc/hermes-tasks/users.acl /tmp/users.acl
        for user in GATEWAY WORKER FLOWER; do
          hash=$$(printenv $${user}_PASSWORD | tr -d '\n' | sha256sum | cut -c -64)
          sed -i "s/PUT_THE_SHA256_OF_THE_$${user}_PASSWORD_HERE/$$hash/" /tmp/users.acl
        done
        exec redis-server /etc/hermes-tasks/redis.conf --bind 0.0.0.0 --dir /data --aclfile /tmp/users.acl
    healthcheck:
      test: [CMD-SHELL, 'REDISCLI_AUTH=$$WORKER_PASSWORD redis-cli --user worker ping | grep -q PONG']
      interval: 2s
      start_period: 60s
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: [../broker_config:/etc/hermes-tasks:ro, redis:/data]

  # Its sessions' processes end with this container. Those of the other two pools outlive their worker.
  local:
    <<: *worker
    command: [worker, --pool, /etc/hermes-tasks/local.yaml, --name, local]
    # Bubblewrap makes namespaces and mounts a /proc, both of which Docker's defaults forbid.
    security_opt: [no-new-privileges, seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
    volumes: [../workers:/etc/hermes-tasks:ro, local:/var/lib/hermes-tasks, store:/mnt/hermes-tasks]

  docker:
    <<: *worker
    command: [worker, --pool, /etc/hermes-tasks/docker.yaml, --name, docker]
    # Whoever has this socket is root on the machine. Sessions' containers are not given it.
    group_add: ["${DOCKER_GID:?see docs/deploying.md}"]
    volumes:
      - ../workers:/etc/hermes-tasks:ro
      - docker:/var/lib/hermes-tasks
      - store:/mnt/hermes-tasks
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock

  ssh:
    <<: *worker
    command: [worker, --pool, /etc/hermes-tasks/ssh.yaml, --name, ssh]
    environment:
      <<: *variables
      BUILD_HOST: ${BUILD_HOST:-set-build-host.invalid}
    volumes:
      - ../workers:/etc/hermes-tasks:ro
      - ssh:/var/lib/hermes-tasks
      - store:/mnt/hermes-tasks
      - ./ssh:/home/hermes-tasks/.ssh:ro

  beat:
    <<: *service
    command: [beat]
    environment: *variables

  flower:
    <<: *service
    command: [flower, --address=0.0.0.0, --port=5555]
    environment:
      HERMES_TASKS_BROKER_URL: redis://flower:${FLOWER_PASSWORD:?see docs/deploying.md}@redis:6379/0
      FLOWER_BASIC_AUTH: admin:${FLOWER_LOGIN_PASSWORD:?see docs/deploying.md}
    ports: ["127.0.0.1:${FLOWER_PORT:-5555}:5555"]

volumes:
  redis:
  store:   # sessions' files and snapshots, which is what to back up
  local:
  docker:
  ssh:
