# One image for workers, beat and Flower. From the repository's root:
#   docker build --file deploy/Dockerfile --tag hermes-tasks .
ARG BASE=debian:12-slim

FROM ${BASE} AS system
# What commands on the local backend can use, beside what a worker needs.
ARG PACKAGES="git ripgrep"
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      bubblewrap ca-certificates openssh-client python3 python3-venv tini ${PACKAGES} \
 && rm -rf /var/lib/apt/lists/*

FROM system AS build
ARG EXTRAS=flower,hiredis,mcp,s3,web
COPY . /source
RUN python3 -m venv /opt/hermes-tasks \
 && /opt/hermes-tasks/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]"

FROM system
COPY --from=build /opt/hermes-tasks /opt/hermes-tasks
COPY workers /etc/hermes-tasks
RUN groupadd --gid 10001 hermes-tasks \
 && useradd --uid 10001 --gid 10001 --create-home hermes-tasks \
 && install --directory --owner 10001 --group 10001 --mode 700 /var/lib/hermes-tasks /mnt/hermes-tasks \
 && chmod -R a+rX /etc/hermes-tasks
ENV PATH=/opt/hermes-tasks/bin:$PATH HERMES_TASKS_STATE_DIR=/var/lib/hermes-tasks LANG=C.UTF-8
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /home/hermes-tasks
# tini reaps what guests leave behind, and passes a signal on to the worker alone.
ENTRYPOINT ["tini", "--", "hermes-tasks"]
CMD ["worker"]
