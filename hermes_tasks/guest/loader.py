"""Makes the bundle's modules importable from memory, and calls `main(bundle)` of its entry module.

It runs as `__main__`. The bundle is a global that an earlier stage has set, or else a line of JSON on
standard input. `backends/guest_sources.py` collects the sources on the worker.
"""

from __future__ import annotations

import sys

# A json.py in the working directory must not shadow the standard library's.
if sys.path and sys.path[0] == "":
    del sys.path[0]
STARTUP_MODULES = frozenset(sys.modules)

import json  # noqa: E402
import marshal  # noqa: E402
from binascii import a2b_base64  # noqa: E402
from importlib import import_module  # noqa: E402
from importlib.machinery import ModuleSpec  # noqa: E402
from types import ModuleType  # noqa: E402

PACKAGE = "_hermes_guest"
PACKAGES = (PACKAGE, f"{PACKAGE}.guest", f"{PACKAGE}.protocol")


class SourceImporter:
    """An import hook that serves `_hermes_guest.guest.*` and `_hermes_guest.protocol.*` from the bundle."""

    def __init__(self, sources: dict[str, str], bytecode: dict[str, str]) -> None:
        self.sources = sources
        self.bytecode = bytecode if bytecode.get("python") == sys.version else {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if name in PACKAGES or (package == PACKAGE and module in self.sources):
            return ModuleSpec(name, self, is_package=name in PACKAGES)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.partition(".")[2]
        if name in self.bytecode:
            exec(marshal.loads(a2b_base64(self.bytecode[name])), module.__dict__)
        elif name in self.sources:
            filename = f"<guest {name.rpartition('.')[2]}>"
            exec(compile(self.sources[name], filename, "exec", dont_inherit=True), module.__dict__)


if __name__ == "__main__":
    bundle = globals().get("bundle") or json.loads(sys.stdin.buffer.readline())
    bundle["startup_modules"] = STARTUP_MODULES
    sys.meta_path.append(SourceImporter(bundle["sources"], bundle.setdefault("bytecode", {})))
    import_module(f"{PACKAGE}.{bundle['entry']}").main(bundle)
