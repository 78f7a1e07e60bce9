"""Metrics, health checks, logs, Flower and `doctor`."""
