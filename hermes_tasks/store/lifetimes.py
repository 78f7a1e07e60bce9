"""Changes the lifetimes in a running environment's record."""

from hermes_tasks.store.connection import Store
from hermes_tasks.store.environments import EnvironmentSpec


def set_lifetimes(store: Store, lease: str, facts: EnvironmentSpec) -> None:
    """Does nothing while another live worker holds the environment."""
    store.run(
        "set_lifetimes", facts.id, lease, facts.model_dump_json(include=set(EnvironmentSpec.model_fields))
    )
