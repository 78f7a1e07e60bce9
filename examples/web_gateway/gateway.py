"""A web page that runs commands, shows their output as it comes, and asks for approvals.

pip install '.[mcp]'    # for Starlette and uvicorn
python examples/web_gateway/gateway.py

It uses the broker in HERMES_TASKS_BROKER_URL, or else an embedded one on which `touch` needs approval.
"""

import os
import secrets
import socket
import uuid
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Route

from hermes_tasks import AsyncClient, HermesTasksError

HERE = Path(__file__).parent
RULES = {"touch": {"programs": "touch", "reason": "It makes a file."}}
CONFIG = {"profiles": {"default": {"approvals": {"rules": RULES}}}}
POLICY = "default-src 'self'; frame-ancestors 'none'"
# Any website that the user has open, and any user of this machine, can send requests to a loopback port. Only
# our page knows this key.
KEY = secrets.token_urlsafe(32)


@asynccontextmanager
async def lifespan(app):
    url = os.environ.get("HERMES_TASKS_BROKER_URL")
    async with AsyncClient(url) if url else AsyncClient.embedded(CONFIG) as client:
        app.state.client, app.state.calls = client, set()
        app.state.session = await client.session(f"web-{uuid.uuid4()}", toolsets=["terminal"])
        print(f"Open {app.state.origin}/#{KEY}", flush=True)
        yield


class Server(uvicorn.Server):
    async def shutdown(self, sockets=None):
        with suppress(HermesTasksError):
            await app.state.session.close()  # this ends the streams that uvicorn is about to wait for
        await super().shutdown(sockets)


async def read_fields(request, *names):
    """Check that the request comes from our page, and return these string fields of its JSON body."""
    origin = app.state.origin
    has_key = secrets.compare_digest(request.headers.get("x-key", "").encode(), KEY.encode())
    if not has_key or request.headers.get("origin", origin) != origin:
        raise HTTPException(403, "Open the address that the gateway printed.")
    with suppress(ValueError, LookupError, TypeError):
        body = await request.json()
        if all(isinstance(body[name], str) for name in names):
            return [body[name] for name in names]
    raise HTTPException(400, f"Send a JSON object with the texts: {', '.join(names)}.")


async def run(request):
    """Run a command, and stream the call's events as one JSON object on each line."""
    (command,) = await read_fields(request, "command")
    call = await app.state.session.submit("terminal", {"command": command})
    app.state.calls.add(call.id)

    async def lines():
        async for event in call.events():
            yield event.model_dump_json() + "\n"

    async def finish():
        """Cancel the call when the stream ends, in case the page has stopped it or has been closed."""
        app.state.calls.remove(call.id)
        await call.cancel()

    return StreamingResponse(lines(), media_type="application/x-ndjson", background=BackgroundTask(finish))


async def answer(request):
    request_id, choice = await read_fields(request, "request_id", "choice")
    # A client can answer for any session on its broker, so a gateway has to check whose request it is.
    if request_id not in app.state.calls or choice not in ("once", "session", "deny"):
        raise HTTPException(400, "There is no such request or choice.")
    return JSONResponse(await app.state.client.answer(request_id, choice, approver="web"))


def file(name):
    return lambda _: FileResponse(HERE / name, headers={"Content-Security-Policy": POLICY})


app = Starlette(
    routes=[
        Route("/", file("page.html")),
        Route("/page.js", file("page.js")),
        Route("/page.css", file("page.css")),
        Route("/run", run, methods=["POST"]),
        Route("/answer", answer, methods=["POST"]),
    ],
    exception_handlers={HermesTasksError: lambda _, error: PlainTextResponse(str(error), 503)},
    lifespan=lifespan,
)

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    app.state.origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with suppress(KeyboardInterrupt):
        Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])
