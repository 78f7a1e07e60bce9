"""The application that `celery -A hermes_tasks` finds. It reads the same variables as the command line."""

from hermes_tasks.broker.app import make_app
from hermes_tasks.cli import celery_commands

_address = celery_commands.get_address()
app = make_app(_address)
celery_commands.install_commands(app, _address)
