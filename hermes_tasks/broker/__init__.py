"""Everything that touches Celery and kombu. No other package imports them.

Several modules rely on private parts of those libraries. `tests/dependencies/test_celery.py` checks each such
reliance, so that an incompatible version fails there, with the name of the module to fix.
"""
