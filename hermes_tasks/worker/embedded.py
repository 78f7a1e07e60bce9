"""The embedded worker's main program. It reads its settings from standard input and answers in one line."""

import json
import logging
import os
import sys

from hermes_tasks.config.loading import load_config, load_pool
from hermes_tasks.config.state import StateFolder
from hermes_tasks.model.address import DEFAULT_NAMESPACE, BrokerAddress
from hermes_tasks.model.errors import ConfigError, HermesTasksError
from hermes_tasks.worker.service import Worker


def main() -> None:
    logging.basicConfig(level=logging.ERROR, format="hermes-tasks worker: %(message)s")
    settings = json.load(sys.stdin)
    try:
        worker = Worker(
            BrokerAddress(settings["url"], DEFAULT_NAMESPACE),
            load_config(settings["config"]),
            load_pool(None),
            StateFolder.open(settings["state_dir"]),
            embedded=True,
        )
        sys.exit(worker.run(on_ready=_answer))
    except HermesTasksError as error:
        _answer(**{"config_error" if isinstance(error, ConfigError) else "error": str(error)})


def _answer(**facts: str) -> None:
    os.write(1, json.dumps(facts).encode() + b"\n")
