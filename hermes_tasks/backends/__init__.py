"""Backends decide where commands run. Another package builds its own backend from the names here."""

from hermes_tasks.backends.base import BackendError, Spec
from hermes_tasks.backends.container import ContainerBackend
from hermes_tasks.backends.remote import Duplex

__all__ = ["BackendError", "ContainerBackend", "Duplex", "Spec"]
