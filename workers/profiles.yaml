# Example profiles. docs/configuration.md has every key.
profiles:
  default:
    terminal: {backend: local}   # no cwd, so every session gets a workspace of its own

  files:                         # a bot that may read and edit, and run nothing
    toolsets: [file]

  untrusted:                     # no network, and no web tools, which would fetch from the worker
    toolsets: [terminal, file, code_execution]
    code_execution: {helpers: scoped}
    terminal: {backend: docker, docker_image: "python:3.12-slim", docker_network: false}

  build:                         # only the workers that serve it need BUILD_HOST
    terminal:
      backend: ssh
      ssh_host: ${BUILD_HOST}    # a name, or an alias in ~/.ssh/config
      lifetime_seconds: 900
