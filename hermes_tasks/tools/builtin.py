"""The list of built-in tools.

The worker adds `execute_code` and `run_code` from `codemode`, and the tools in `deferred.py`.
"""

from hermes_tasks.tools.patch import PATCH
from hermes_tasks.tools.process import PROCESS
from hermes_tasks.tools.read_file import READ_FILE
from hermes_tasks.tools.search_files import SEARCH_FILES
from hermes_tasks.tools.terminal import TERMINAL
from hermes_tasks.tools.web.extract import WEB_EXTRACT
from hermes_tasks.tools.web.search import WEB_SEARCH
from hermes_tasks.tools.write_file import WRITE_FILE

BUILTIN_TOOLS = (
    TERMINAL,
    PROCESS,
    READ_FILE,
    WRITE_FILE,
    PATCH,
    SEARCH_FILES,
    WEB_SEARCH,
    WEB_EXTRACT,
)
"""In the order in which a model sees them, unless its session lists toolsets.

Each name must also be in `BASIC_TOOLSETS` in `toolsets/names.py`.
"""
