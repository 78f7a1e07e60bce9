"""The state folder of a release's `up` keeps its sessions' files, and Docker's volumes outlast a stop."""

from contextlib import closing

import pytest
import yaml

from support.sessions import Tools
from support.up import Up
from upgrade.releases import output_of


@pytest.mark.parametrize("site", ["docker"], indirect=True)
def test_the_files_of_its_sessions_are_found(release, site, short_path):
    profiles = {"default": {}, "docker": {"terminal": site.terminal}}
    (config := short_path / "config.yaml").write_text(yaml.safe_dump({"profiles": profiles}))
    with closing(Up(short_path, HERMES_TASKS_CONFIG=str(config), **site.env)) as up:
        up.start("--state-dir", up.state, command=release.command)
        for name in profiles:
            call = ["call", "terminal", '{"command": "echo old > note"}', "--session", "s", "--profile", name]
            output_of([*release.command, *call], {"HERMES_TASKS_BROKER_URL": up.url})
        for expected in ("old", "old\nnew"):
            up.service.stop()
            client = up.start()
            for name in profiles:
                assert Tools(client.session("s", profile=name)).sh("cat note; echo new >> note") == expected
    site.clear()
