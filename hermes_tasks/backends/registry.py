"""Finds the backend that `terminal.backend` names. Each is imported on first use, along with its SDK."""

import pkgutil

from hermes_tasks.backends.base import Backend, BackendContext, BackendError
from hermes_tasks.config.builtin_backends import BUILTIN_BACKENDS
from hermes_tasks.config.terminal import Terminal, installed_backends


def backend_for(context: BackendContext, terminal: Terminal) -> Backend:
    """Create a backend for these settings. Raise `BackendError` if a module that it needs is missing."""
    name = terminal.backend
    builtin = BUILTIN_BACKENDS.get(name)
    try:
        if builtin:
            backend_class = pkgutil.resolve_name(builtin.class_path)
        else:
            backend_class = installed_backends()[name].load()
        backend: Backend = backend_class(context, terminal)
    except ImportError as error:
        advice = f"Install hermes-tasks with its extra '{name}'" if builtin else "Install it"
        raise BackendError(
            f"The {name} backend needs the module {error.name} on the worker. {advice}"
        ) from error
    return backend
