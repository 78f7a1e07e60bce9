"""Makes git in a container trust repositories that belong to another user id.

Git's ownership check protects the users of a machine from each other. A container has only one session in it,
whose mounted projects and unpacked archives keep the user ids that they had elsewhere.
"""

from collections.abc import Mapping

VARIABLE = "GIT_CONFIG_PARAMETERS"
SYSTEM_FILE = "/etc/gitconfig"
# Git before 2.38 ignores the variable, and `git clone`, `su -` and tox drop it. The variable is needed too,
# for a read-only image and for a git that has its system file elsewhere.
WRITE_SYSTEM_FILE = f"""
with contextlib.suppress(OSError):
    file = os.open({SYSTEM_FILE!r}, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    os.write(file, b"\\n[safe]\\n\\tdirectory = *\\n")
"""


def safe_directory_variable(variables: Mapping[str, str]) -> dict[str, str]:
    """Return `VARIABLE` set to trust every directory. Its value in `variables` comes last, and so wins."""
    return {VARIABLE: f"'safe.directory=*' {variables.get(VARIABLE, '')}".strip()}
