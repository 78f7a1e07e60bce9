import atexit
import shutil
import tempfile
from pathlib import Path

_SETTINGS = (".cache", ".config", ".docker", ".gitconfig", ".pip", ".pyenv")


def home_without_profile():
    """Return an empty home folder, so that the developer's own login profile cannot affect a test."""
    home = Path(tempfile.mkdtemp(prefix="hermes-tasks-home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    for name in _SETTINGS:
        if (Path.home() / name).exists():
            (home / name).symlink_to(Path.home() / name)
    return str(home)
