import pytest

from hermes_tasks.config.terminal import Terminal
from hermes_tasks.guest.path_guard import PathGuard
from hermes_tasks.guest.requests import RequestError
from hermes_tasks.policy import paths


def refused(names, *, reading=True, workspace="/workspace", **terminal):
    guard = PathGuard(paths.build_path_rules(Terminal(**terminal), []), workspace)
    return [name for name in names if guard.is_blocked(name, reading=reading)]


def test_example_env_files_are_ordinary_on_the_host():
    ordinary = (
        ".env.example .env-example .env.local.example .env.example.local .env.production.sample .env.dist "
        ".env.template .env.test.tmpl .env.EXAMPLE .env.j2 .envrc.example .npmrc.sample .environment "
        ".cargo/config.toml dotfiles/.bashrc"
    )
    private = (
        ".env .env-prod .env_prod .env.local .env.distribution .env.prod.example.com .envrc .npmrc .my.cnf "
        ".vault-token .cargo/credentials.toml"
    )
    names = [f"/srv/app/{name}" for name in f"{ordinary} {private}".split()]
    assert refused(names, reading=False) == [f"/srv/app/{name}" for name in private.split()]


def test_a_mounted_file_is_checked_by_its_path_inside_and_on_the_host():
    volumes = ["/home/u/.aws:/keys:ro", "/home/u:/u", "/srv/app:/workspace/app:ro", "/srv/key:/root/.netrc"]
    private = ["/keys/config", "/u/.bashrc", "/workspace/app/.env", "/root/.netrc", "/proc/sys/vm/swappiness"]
    ordinary = ["/u/notes", "/workspace/.env", "/workspace/app2/.env", "/etc/hosts", "/root/.bashrc"]
    assert refused(private + ordinary, reading=False, backend="docker", docker_volumes=volumes) == private


@pytest.mark.parametrize(
    "terminal",
    [
        {"backend": "docker", "docker_volumes": ["/srv/app:/workspace/"]},
        {"backend": "docker", "docker_extra_args": "-v shared:/workspace"},
        {"backend": "docker", "cwd": "/srv/app", "docker_mount_cwd_to_workspace": True},
        {"backend": "ssh", "cwd": "/workspace"},
        {"cwd": "/workspace"},
        {"cwd": "/workspace", "confine": True},
    ],
)
def test_a_folder_that_stands_in_for_the_workspace_is_the_hosts(terminal):
    assert refused(["/workspace/.env", "/workspace/a"], **terminal) == ["/workspace/.env"]


def test_replacing_the_workspace_with_a_symlink_does_not_expose_its_target(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "workspace").symlink_to("home")
    guard = PathGuard(paths.build_path_rules(Terminal(confine=False), []), str(tmp_path / "workspace"))
    with pytest.raises(RequestError, match="is refused"):
        guard.check(str(tmp_path / "workspace/.env"), reading=True)
