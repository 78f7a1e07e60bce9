"""The `mcp` command, which serves the tools to MCP clients."""

import logging
import os
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from hermes_tasks.cli import options
from hermes_tasks.model.errors import ConfigError

if TYPE_CHECKING:
    from hermes_tasks.gateways.mcp.service import McpService
    from hermes_tasks.gateways.mcp.tokens import TokenBinding

TOKEN_VARIABLE = "HERMES_TASKS_MCP_TOKEN"


@dataclass(frozen=True)
class _McpOptions:
    profile: str
    toolsets: list[str] | None
    session: str | None
    http: bool
    host: str
    port: int
    token_file: str | None
    broker: str | None
    namespace: str
    config: str | None
    state_dir: str | None
    store: str | None


def _parse_names(_context: object, _option: object, text: str | None) -> list[str] | None:
    return None if text is None else text.replace(",", " ").split()


@click.command()
@options.profile
@click.option(
    "--toolsets", metavar="A,B", callback=_parse_names, help="By default, all that the profile has."
)
@click.option("--session", metavar="ID", help="A session to use and leave open. By default, a new one.")
@click.option("--http", is_flag=True, help="Serve streamable HTTP instead of stdio.")
@click.option("--host", metavar="ADDRESS", default="127.0.0.1", show_default=True, help="Where to listen.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    default=8765,
    show_default=True,
    help="With 0, a free one is chosen.",
)
@click.option(
    "--token-file",
    metavar="FILE",
    envvar=f"{TOKEN_VARIABLE}_FILE",
    show_envvar=True,
    help="Bearer tokens, each with its profile and toolsets.",
)
@options.broker_options
@options.worker_files
@click.pass_context
def mcp(context: click.Context, /, **given: Any) -> None:
    """Serve the tools to an MCP client.

    With no broker set, it starts an embedded one, and over stdio works in the current folder.

    HTTP needs --token-file, or one token in HERMES_TASKS_MCP_TOKEN for --profile and --toolsets.
    """
    settings = _McpOptions(**given)
    other_transport_options = ("session",) if settings.http else ("host", "port", "token_file")
    for name in other_transport_options:
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            problem = "is for stdio: each token has its own session" if settings.http else "needs --http"
            raise click.UsageError(f"--{name.replace('_', '-')} {problem}.")
    if not find_spec("mcp_types"):  # this package comes with version 2 of the SDK
        raise ConfigError("The MCP server needs the extra 'mcp'. In a clone, run: pip install '.[mcp]'")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if settings.http:
        _serve_http(settings)
    else:
        _serve_stdio(settings)


def _serve_stdio(settings: _McpOptions) -> None:
    import asyncio

    from hermes_tasks.embedded.folders import get_default_cwd

    cwd = None if settings.broker else get_default_cwd(settings.config, settings.profile)
    asyncio.run(_make_service(settings).run_stdio(settings.session, settings.toolsets, cwd))


def _serve_http(settings: _McpOptions) -> None:
    import asyncio
    from ipaddress import ip_address

    from hermes_tasks.embedded.folders import lock_mcp_state_folder

    bindings = _read_tokens(settings)
    if not (settings.broker or settings.state_dir):
        settings = replace(settings, state_dir=lock_mcp_state_folder())

    from hermes_tasks.gateways.mcp.http import PATH, get_origin, listen

    with listen(settings.host, settings.port) as listener:
        if not ip_address(listener.getsockname()[0]).is_loopback:
            click.echo(
                "Other machines can connect, and tokens travel unencrypted: put TLS in front.", err=True
            )
        announce = partial(click.echo, f"The MCP server is ready at {get_origin(listener)}{PATH}")
        asyncio.run(_make_service(settings).run_http(bindings, listener, announce))


def _make_service(settings: _McpOptions) -> "McpService":
    from hermes_tasks import AsyncClient
    from hermes_tasks.client import internal
    from hermes_tasks.embedded.stack import EmbeddedStack
    from hermes_tasks.gateways.mcp.service import McpService

    def connect() -> AsyncClient:
        if settings.broker:
            return AsyncClient(settings.broker, namespace=settings.namespace)
        stack = partial(
            EmbeddedStack,
            settings.config,
            settings.state_dir,
            store=settings.store,
            is_personal=not settings.http,
        )
        return internal.async_client_from_stack(stack)

    return McpService(connect, settings.profile, is_embedded=not settings.broker)


def _read_tokens(settings: _McpOptions) -> dict[str, "TokenBinding"]:
    from hermes_tasks.config.loading import validate
    from hermes_tasks.gateways.mcp.tokens import TokenBinding, read_token_file

    token = os.environ.pop(TOKEN_VARIABLE, "")  # so that an embedded worker does not inherit it
    if token and settings.token_file:
        raise click.UsageError(f"Give either --token-file or {TOKEN_VARIABLE}, and not both.")
    if token:
        return {
            "default": validate(TokenBinding, TOKEN_VARIABLE, {"token": token, "toolsets": settings.toolsets})
        }
    if not settings.token_file:
        raise click.UsageError(f"HTTP needs a bearer token. Set {TOKEN_VARIABLE}, or give --token-file.")
    if settings.toolsets is not None:
        raise click.UsageError("With --token-file, give each token its toolsets in that file.")
    return read_token_file(settings.token_file)
