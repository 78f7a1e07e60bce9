"""One program searches the catalog, calls an MCP server in a loop, and calls back into the gateway.

pip install '.[mcp]' mcp-server-git
python examples/catalog/gateway.py PATH_OF_A_GIT_REPOSITORY
"""

import sys
from pathlib import Path

from hermes_tasks import Client

GIT_SERVER = {"command": sys.executable, "args": ["-m", "mcp_server_git"]}


def summarise(client, repository):
    def current_project() -> str:
        """Return the path of the repository that the user is talking about."""
        return str(repository)

    def send_message(text: str) -> None:
        """Send the user a message."""
        print(f"To the user: {text}")

    session = client.session("catalog-example", gateway_tools=[current_project, send_message])
    return session.call("execute_code", {"code": Path(__file__).with_name("program.py").read_text()})


if __name__ == "__main__":
    with Client.embedded({"profiles": {"default": {"mcp_servers": {"git": GIT_SERVER}}}}) as embedded:
        print(summarise(embedded, Path(*sys.argv[1:]).resolve()).value["output"], end="")
