"""The backend for a name in `terminal.backend`. Each is imported on first use, with its library."""

from importlib.metadata import EntryPoint

from hermes_tasks.backends.base import Backend, BackendContext, BackendError
from hermes_tasks.config.terminal import BUILTIN_BACKENDS, Terminal, installed_backends


def backend_for(context: BackendContext, terminal: Terminal) -> Backend:
    name = terminal.backend
    builtin = EntryPoint(name, f"{__package__}.{name}:{name.capitalize()}Backend", "")
    try:
        backend: Backend = (builtin if name in BUILTIN_BACKENDS else installed_backends()[name]).load()(
            context, terminal
        )
    except ImportError as error:
        advice = f"Install hermes-tasks with its extra '{name}'" if name in BUILTIN_BACKENDS else "Install it"
        raise BackendError(
            f"The {name} backend needs the module {error.name} on the worker. {advice}"
        ) from error
    return backend
