"""Measures many sessions on one worker, and how time and memory grow with ten times the work."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
from beside_celery import reading
from services import Fleet
from timing import Row, calling, medians

from hermes_tasks.backends.bundle import WARM_INTERPRETER_TTL
from support.catalog import plain

SESSIONS = 500
IDLE_SECONDS = 10
MB = 1e6


def pss(processes):
    return sum(it.memory_full_info().pss for it in processes) / MB


def echoing(session):
    return calling(session, "terminal", {"command": "echo 1"}, lambda it: it["output"] == "1")


def running(session):
    return calling(session, "execute_code", {"code": "print(1)"}, lambda it: it["output"] == "1\n")


def open_sessions(fleet, count):
    sessions = [fleet.session() for _ in range(count)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda it: echoing(it)(), sessions))
    return sessions


def sessions(stack):
    lone, full = (Fleet(stack, {"default": {"terminal": {"lifetime_seconds": 3600}}}) for _ in range(2))
    full.start_service("beat")
    worker = psutil.Process(full.worker.pid)
    yield Row("an idle worker, PSS | the limit", pss([worker]), 150, "MB", 1)
    began = time.perf_counter()
    opened = open_sessions(full, SESSIONS // 10)
    tenth = time.perf_counter() - began
    opened += open_sessions(full, SESSIONS - len(opened))
    yield Row(f"starting {SESSIONS} sessions | a tenth of them", time.perf_counter() - began, tenth, "s", 12)
    one, many = medians(50, (reading(lone.session()), 20), (reading(opened[0]), 20))
    yield Row(f"read_file among {SESSIONS} sessions | alone", many, one, "ms", 1.5)

    cold = pss(worker.children(recursive=True))
    for session in opened[: SESSIONS // 10]:
        running(session)()
    yield f"A warm interpreter: {(pss(worker.children(recursive=True)) - cold) / (SESSIONS // 10):.1f} MB PSS"
    for session in opened[SESSIONS // 10 :]:
        running(session)()
    time.sleep(WARM_INTERPRETER_TTL + 1)
    guests = worker.children(recursive=True)
    yield Row("an idle environment, PSS | the limit", pss(guests) / SESSIONS, 15, "MB", 1)
    yield Row("their idle worker, PSS | the limit", pss([worker]), 150, "MB", 1)

    def cpu():
        return sum(sum(it.cpu_times()[:2]) for it in (worker, *guests))

    before = cpu()
    time.sleep(IDLE_SECONDS)
    yield Row(
        "CPU of all of those while idle | 2% of a core", (cpu() - before) * 100 / IDLE_SECONDS, 2, "%", 1
    )


def growth(stack):
    def catalog(tools):
        return {"mcp_servers": {"plain": plain(tools, scope="session")}}

    profiles = {
        "default": {"code_execution": {"max_tool_calls": 10_000}},
        "500": catalog(500),
        "5000": catalog(5000),
    }

    def output(fleet, size):
        session = fleet.session()
        command = f"yes 0123456789 | head -c {size}"
        return calling(session, "terminal", {"command": command}, lambda it: it["output"].startswith("0123"))

    def file(fleet, size):
        session = fleet.session()
        text, end = "0123456789\n" * (size // 11), "the end"
        steps = [
            calling(
                session, "write_file", {"path": "big", "content": text + end}, lambda it: it["bytes_written"]
            ),
            calling(
                session,
                "patch",
                {"path": "big", "old_string": end, "new_string": "!"},
                lambda it: it["success"],
            ),
            calling(session, "read_file", {"path": "big"}, lambda it: it["file_size"] == len(text) + 1),
        ]
        return lambda: sum(step() for step in steps)

    def nested(fleet, calls):
        session = fleet.session()
        reading(session)
        code = f"print(sum(read_file('file.txt')['total_lines'] for _ in range({calls})))"
        return calling(session, "execute_code", {"code": code}, lambda it: int(it["output"]) == 64 * calls)

    def listed(fleet, tools):
        def sample():
            own = fleet.session(profile=str(tools))
            taken = calling(
                own, "tool_search", {"query": "chore 7"}, lambda it: it["total_available"] > tools
            )()
            own.close()
            return taken

        return sample

    works = [
        ("bytes of output", output, 20_000_000),
        ("bytes written, patched and read", file, 1_000_000),
        ("nested calls", nested, 500),
        ("tools listed and searched", listed, 500),
    ]
    fleet = Fleet(stack, profiles)
    for name, work, size in works:
        small, large = medians(5, (work(fleet, size), 1), (work(fleet, 10 * size), 1))
        yield Row(f"{10 * size:,} {name} | a tenth", large, small, "ms", 12)
        small, large = (peak_growth(profiles, work, it) for it in (size, 10 * size))
        yield Row("    the worker's peak above its rest | a tenth", large, max(small, 1), "MB", 12)


def peak_growth(profiles, work, size):
    """Measure peak memory growth in a new worker, which has no freed memory to reuse."""
    with ExitStack() as stack:
        fleet = Fleet(stack, profiles)
        sample, process = work(fleet, size), Path(f"/proc/{fleet.worker.pid}")

        def peak():
            return int((process / "status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / MB

        echoing(fleet.session())()
        (process / "clear_refs").write_text("5")
        before = peak()
        sample()
        return peak() - before
