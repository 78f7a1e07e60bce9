"""The Celery application, and the embedded broker and worker."""
