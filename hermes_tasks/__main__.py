from hermes_tasks.cli.main import main

main(prog_name="hermes-tasks")
