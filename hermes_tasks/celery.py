"""The application that `celery -A hermes_tasks` finds, set up from the same variables as the command line."""

from hermes_tasks.broker.app import make_app
from hermes_tasks.cli import celery_commands

_address = celery_commands.address_in_use()
app = make_app(_address)
celery_commands.take_over_commands(app, _address)
