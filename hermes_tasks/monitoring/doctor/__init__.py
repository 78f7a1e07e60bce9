"""The checks of the `doctor` command. `runner.run_checks` is the entry point."""
