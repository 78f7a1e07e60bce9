"""What the calls run. Each records in the ledger that it has started, and prints numbered lines over time."""

from dataclasses import dataclass, field

PROGRAM = """
from concurrent.futures import ThreadPoolExecutor
import time

with open({ledger!r}, "a") as ledger:
    ledger.write("{token}\\n")

def step(number):
    result = terminal(f"echo {token}.{{number}} >> {ledger}; echo line; sleep {pause}; echo {{number}}")
    assert result.get("exit_code") == 0, result
    return result["output"].replace("\\n", " ")

with ThreadPoolExecutor({threads}) as threads:
    for line in (threads.map if {threads} > 1 else map)(step, range(1, {steps} + 1)):
        print(line, flush=True)
        time.sleep({pause} / 4)
"""


@dataclass
class Work:
    tool: str
    arguments: dict
    lines: int = 0
    nested_calls: int = 0
    stdin: bytes = field(default=b"", repr=False)
    """For `exec`, whose command copies it to standard error."""
    output: str = field(init=False, repr=False)

    def __post_init__(self):
        self.output = "".join(f"line {number}\n" for number in range(1, self.lines + 1))


def quick_command(ledger, token, rng):
    before, after = rng.choices(["", "sleep .05", "sleep .4"], [6, 3, 1], k=2)
    return Work("terminal", {"command": f"{before}\necho {token} >> {ledger}\n{after}"})


def printing_command(ledger, token, seconds):
    """Each line is written in two parts, so that a fault can come in the middle of one."""
    steps = max(1, round(seconds / 0.25))
    loop = f'for ((i = 1; i <= {steps}; i++)); do printf "line "; sleep .25; echo $i; done'
    return Work("terminal", {"command": f"echo {token} >> {ledger}; {loop}"}, steps)


def exact_command(ledger, token, seconds, rng):
    """Return work for `session.exec`. It reads some input between lines, so both are under way at a fault."""
    steps, block = max(1, round(seconds / 0.25)), rng.choice([1, 1000, 300_000])
    step = f'printf "line "; head -c {block} >&2; sleep {min(seconds, 0.25)}; echo $i'
    command = f"echo {token} >> {ledger}; for ((i = 1; i <= {steps}; i++)); do {step}; done"
    return Work("exec", {"command": command}, steps, stdin=rng.randbytes(steps * block))


def program(ledger, token, seconds, threads):
    steps = max(1, round(seconds / 0.5)) * threads
    code = PROGRAM.format(ledger=str(ledger), token=token, steps=steps, pause=0.4, threads=threads)
    return Work("execute_code", {"code": code}, steps, steps)


def choose(ledger, token, rng, slow_share):
    """Return random work, of which `slow_share` takes up to 4 s."""
    seconds = rng.uniform(0.5, 4) if rng.random() < slow_share else 0
    if rng.random() < (0.25 if seconds else 0.05):
        return exact_command(ledger, token, seconds, rng)
    if rng.random() < (0.4 if seconds else 0.05):
        return program(ledger, token, seconds, threads=rng.choice([1, 1, 3]))
    return printing_command(ledger, token, seconds) if seconds else quick_command(ledger, token, rng)
