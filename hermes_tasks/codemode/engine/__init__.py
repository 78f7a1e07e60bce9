"""The code of the confined process that runs one JavaScript program. It imports nothing from the worker."""
