"""From nothing to Hermes' own command on two workers, by the commands of docs/how-to/hermes-agent.md."""

import json
import sys
from contextlib import closing

from support.machine import free_port, need
from support.operating import Flower
from support.pages import Terminal, block
from support.waiting import eventually


def test_the_page_leads_to_a_turn_on_the_fleet_which_flower_shows(venv, new_home, model, sleeper):
    need("redis-server")
    settings = {"default": "scripted", "provider": "custom", "context_length": 128000, "base_url": model.url}
    home, prompt = new_home({}, plugins={}, model=settings), "Run pwd in the terminal."
    (home.folder / "fleet").symlink_to(sys.prefix)
    (home.folder / "agent").symlink_to(venv)
    model.scripts[prompt] = [
        [("terminal", {"command": "pwd"})],
        [("terminal", {"command": f"{sleeper}", "background": True, "notify_on_complete": True})],
        [("terminal", {"command": f"bash -c '{sleeper} > /dev/null 2>&1 &'"})],
        "There.",
    ]
    with closing(Terminal(home.folder)) as terminal:
        logs = terminal.type(block("how-to/hermes-agent", "--workers").replace("16379", str(free_port())))
        terminal.env["PYTHONPATH"] = home.env["PYTHONPATH"]
        terminal.type(block("how-to/hermes-agent", "plugins enable"))
        # `hermes model` would ask for a model's key.
        printed = terminal.type(block("how-to/hermes-agent", "hermes -z"), leaving_out=["hermes model"])

        where, started, detached = map(json.loads, model.results(prompt))
        assert printed[-1].strip() == "There."
        assert "backend: none" in (home.hermes / "config.yaml").read_text()
        assert where["output"].startswith(f"{home.folder}/hermes-tasks/workspaces/")
        assert "poll" in started["notify_unsupported"]
        assert detached["exit_code"] == 0
        eventually(lambda: not sleeper.count(), "the processes to end with Hermes")
        flower = Flower(logs[-1])
        eventually(lambda: flower.get("api/workers").json().keys() == {"hermes@worker-1", "hermes@worker-2"})
        eventually(lambda: sum("terminal" in str(it) for it in flower.get("api/tasks").json().values()) == 3)
