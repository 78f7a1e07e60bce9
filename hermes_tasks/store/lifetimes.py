"""Changes the lifetimes in a running environment's record."""

from hermes_tasks.store.connection import Store
from hermes_tasks.store.environments import EnvironmentSpec


def set_lifetimes(store: Store, lease: str, spec: EnvironmentSpec) -> None:
    """Store an environment's spec with its new lifetimes, unless another worker holds the environment."""
    spec_json = spec.model_dump_json(include=set(EnvironmentSpec.model_fields))  # `spec` may be a record
    store.run("set_lifetimes", lease=lease, environment_id=spec.id, spec_json=spec_json)
