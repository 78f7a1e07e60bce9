"""The built-in tools. `catalog/tool.py` says how to add one.

A tool runs on the worker. It asks the guest to do whatever must happen inside the session's environment, and
formats the reply for the model.

Each tool is defined in the module of its name, the web tools in `web/`, and the tools that run programs in
`hermes_tasks.codemode`. The other modules here support the file tools.
"""
