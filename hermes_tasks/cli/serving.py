"""`worker`: running a service in the foreground."""

import logging
import sys

import click

from hermes_tasks.cli import options

logger = logging.getLogger(__name__)


@click.command()
@click.option("--pool", metavar="FILE", help="Which backends and profiles to serve. By default, all.")
@click.option("--name", metavar="NAME", help="Its name. By default, one made from the host's.")
@options.deployment
@options.worker_files
def worker(
    pool: str | None,
    name: str | None,
    broker: str | None,
    namespace: str,
    config: str | None,
    state_dir: str | None,
) -> None:
    """Run a worker until it is told to stop.

    SIGTERM or Ctrl-C lets the running calls end first. A second one, or SIGQUIT, cancels them.
    """
    from hermes_tasks.config.loading import load_config, load_pool
    from hermes_tasks.config.state import StateFolder
    from hermes_tasks.model.address import BrokerAddress
    from hermes_tasks.worker.service import Worker

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("hermes_tasks").setLevel(logging.INFO)
    profiles, selection = load_config(config), load_pool(pool)
    address = BrokerAddress.parse(broker, namespace)
    service = Worker(address, profiles, selection, StateFolder.open(state_dir), name)
    own = service.registration
    if unguarded := [it for it in own.profiles if profiles.profiles[it].approvals.mode != "off"]:
        logger.warning("This version asks for no approvals: every call in %s runs.", ", ".join(unguarded))
    served = ", ".join(own.profiles)
    sys.exit(
        service.run(lambda: logger.info("Worker %s is ready at %s, serving %s.", own.name, address, served))
    )
