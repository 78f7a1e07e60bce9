"""A file with no settings is refused at start-up, as it is at a reload."""

import pytest

from hermes_tasks import Client, ConfigError
from hermes_tasks.config.worker_config import load_worker_config
from support.services import clean_environment
from support.waiting import eventually

EMPTY = ["", " \n\t\n", "\ufeff", "\r\n", "# later\n", "---\n", "---\n...\n", "null", "~", '""']


@pytest.mark.parametrize("role", ["profiles", "pool", "hermes"])
def test_a_file_without_settings_is_refused(tmp_path, role):
    file = tmp_path / "config.yaml"
    key, sources = {
        "profiles": ("profiles", [file]),
        "pool": ("policy", [None, file]),
        "hermes": ("terminal", [{"profiles": {"default": {"hermes_config": str(tmp_path)}}}]),
    }[role]
    braces = [] if role == "pool" else ["{}"]  # a pool that says so serves every profile
    for text in [*EMPTY, *braces, f"{key}:\n", f"{key}:\n  # a: b\n", f"{key}: {{}}", f"{key}: ''"]:
        for encoding in ("utf-8", "utf-16"):
            file.write_text(text.removeprefix("\ufeff" if encoding == "utf-16" else ""), encoding)
            with pytest.raises(ConfigError, match=r"config\.yaml: it is empty"):
                load_worker_config(*sources)


def test_a_bare_profile_and_an_empty_env_file_are_accepted(tmp_path):
    (tmp_path / ".env").touch()
    (tmp_path / "c.yaml").write_text("profiles:\n  default:\n  other: {env_file: .env}\n")
    assert list(load_worker_config(tmp_path / "c.yaml").served) == ["default", "other"]
    assert list(load_worker_config({}).served) == ["default"]


def test_every_way_to_start_refuses_it_and_so_does_a_reload(fleet):
    (file := fleet.folder / "empty.yaml").write_text("# nothing yet\n")
    state = fleet.folder / "unused"
    for command, code in [(["worker"], 2), (["up"], 2), (["call", "terminal", "{}"], 2), (["doctor"], 1)]:
        broker = {"HERMES_TASKS_BROKER_URL": fleet.redis.url} if command == ["worker"] else {}
        ran = fleet.command(*command, "--config", file, "--state-dir", state, env=clean_environment(**broker))
        assert (ran.returncode, "empty.yaml: it is empty" in ran.stdout + ran.stderr) == (code, True), ran
    assert not state.exists()
    with pytest.raises(ConfigError, match="it is empty"):
        Client.embedded(file)
    worker = fleet.worker(profiles={"kept": {}})
    worker.config.write_text("profiles:\n")
    eventually(lambda: "it is empty" in worker.log, lambda: worker.log)
    assert fleet.client().session("s", profile="kept").call("terminal", {"command": "true"}).status == "ok"
