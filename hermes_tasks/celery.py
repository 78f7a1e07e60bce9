"""The application that `celery -A hermes_tasks` finds, set up from the same variables as the command line."""

import os

from hermes_tasks.broker.app import make_app
from hermes_tasks.model.address import DEFAULT_NAMESPACE, BrokerAddress

app = make_app(BrokerAddress.parse(None, os.environ.get("HERMES_TASKS_NAMESPACE") or DEFAULT_NAMESPACE))
