"""Commands that use a known amount of CPU time, and the usage that a session's listing then shows."""

BURN_SECONDS = 0.2
BURN_CODE = f"import time\nwhile time.process_time() < {BURN_SECONDS}: pass\n"
BURN = f"python3 -S -c '{BURN_CODE}'"


def info_of(client, session):
    (info,) = [it for it in client.sessions(profile=session.profile) if it.id == session.id]
    return info


class BurnCounter:
    """Counts a session's CPU time in units of `BURN_SECONDS`, which rounds the shell's share away."""

    def __init__(self, client, session):
        self._read = lambda: info_of(client, session).usage.cpu_seconds
        self._counted = self._read()

    def take(self):
        """Return the burns since the last time that there were any."""
        seconds = self._read()
        burns = int((seconds - self._counted) / BURN_SECONDS + 0.2)  # /proc has only hundredths of seconds
        if burns:
            self._counted = seconds
        return burns
