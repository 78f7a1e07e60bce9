"""The tools for watching a fleet: metrics, health checks, logs, Flower and `doctor`."""
