"""The Celery worker: its tasks, its pool, its lease and the gate."""
