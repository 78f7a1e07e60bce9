site_name: hermes-tasks
site_description: Run an AI agent's tool calls and programs on a fleet of Celery workers.
strict: true
use_directory_urls: false  # so that site/index.html works without a web server
hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

# Only syntax that GitHub also renders. The reader's browser loads Mermaid; the build fetches nothing.
markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_attribute_values: false
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Start here:
      - quickstart.md
      - concepts.md
      - glossary.md
  - How-to guides:
      - how-to/write-a-gateway.md
      - how-to/hermes-agent.md
      - how-to/isolate-users.md
      - how-to/approve-commands.md
      - how-to/deploy.md
      - how-to/upgrade.md
      - how-to/remove-a-machine.md
      - how-to/back-up.md
  - Reference:
      - Clients:
          - python.md
          - api.md
          - command-line.md
          - shell.md
          - exec.md
          - files.md
          - hermes.md
          - mcp.md
      - Tools:
          - tools.md
          - programs.md
          - run-code.md
          - web.md
          - catalog.md
          - mcp-servers.md
          - plugins.md
      - Safety:
          - security.md
          - guard.md
          - approvals.md
          - masking.md
          - audit.md
      - Where commands run:
          - configuration.md
          - sandbox.md
          - backends.md
          - cloud-backends.md
          - environments.md
          - workspaces.md
          - coming-back.md
          - snapshots.md
          - store.md
          - housekeeping.md
          - resources.md
      - Operations:
          - fleet.md
          - operating.md
          - deploying.md
          - monitoring.md
          - recovery.md
          - faults.md
          - load.md
          - limits.md
  - About the project:
      - architecture.md
      - performance.md
      - changelog.md
