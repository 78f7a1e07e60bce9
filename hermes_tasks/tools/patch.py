"""The `patch` tool."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from hermes_tasks.catalog.tool import Arguments, Tool, parameter, parameters
from hermes_tasks.common.payload import Payload
from hermes_tasks.masking.masker import contains_mask
from hermes_tasks.offload.jobs import ChildLimits, run_in_child
from hermes_tasks.tools import files, lint, planning
from hermes_tasks.tools.contents import WHOLE_FILE, EditPlan, LoadedFiles
from hermes_tasks.tools.context import ToolContext
from hermes_tasks.tools.parameters import CROSS_PROFILE, path
from hermes_tasks.tools.patching.replace import MAX_GROWTH

_SMALL_ARGUMENT_BYTES = 16 * 1024
_LONG_INDENTATION = b" " * 128
_AS_SPACES = bytes.maketrans(b"\t\0", b"  ")  # UTF-16 has a NUL beside each space
_REQUIRED = {"replace": ("path", "old_string", "new_string"), "patch": ("patch",)}


def _mode(arguments: Arguments) -> str | None:
    """Return the mode. Models often give `patch` without setting `mode`."""
    return "patch" if arguments.get("patch") and not arguments.get("old_string") else arguments.get("mode")


def _validate(_: ToolContext, arguments: Arguments) -> Iterator[str]:
    mode = _mode(arguments)
    for name in _REQUIRED.get(mode or "", ()):
        if name not in arguments:
            yield f"'{name}' is required in {mode} mode."
        elif not arguments[name] and name != "new_string":
            yield f"'{name}' must not be empty."
    if mode == "replace" and arguments.get("old_string", 0) == arguments.get("new_string"):
        yield "'old_string' and 'new_string' are the same."


def _run(context: ToolContext, arguments: Arguments) -> dict[str, Any]:
    is_v4a = _mode(arguments) == "patch"
    with files.edit_lock(context):
        loaded, plan = (
            _plan_v4a(context, arguments["patch"]) if is_v4a else _plan_replacement(context, arguments)
        )
        files.commit(context, plan, unchanged=loaded.files.values())
    context.notices.extend(plan.notices)
    reports = lint.check_written(plan, context.cancel_scope)
    return {"success": True, **plan.value, "lint": reports if is_v4a else reports[arguments["path"]]}


def _plan_replacement(context: ToolContext, arguments: Arguments) -> tuple[LoadedFiles, EditPlan]:
    name, old, new = (arguments[key] for key in _REQUIRED["replace"])
    loaded, replace_all = files.load(context, {name: WHOLE_FILE}), arguments["replace_all"]
    work = partial(
        planning.plan_replacement, loaded, (old, new), replace_all, context.profile.tool_output.max_bytes
    )
    size = loaded.contents.size + old.size + new.size
    if replace_all:  # estimate the growth in the same way as `replace` does for its limit
        size += min(MAX_GROWTH, loaded.contents.size // old.size * (new.size + 32))
    return loaded, files.run_planner(
        context, work, size, is_small=not replace_all and _is_small(loaded, old, new)
    )


def _plan_v4a(context: ToolContext, patch: Payload) -> tuple[LoadedFiles, EditPlan]:
    patch_paths = run_in_child(
        partial(planning.get_patch_paths, patch),
        context.cancel_scope,
        "Nothing was changed: reading this patch",
        ChildLimits(
            memory_bytes=1024**3 if patch.size > 4 * 1024**2 else ChildLimits().memory_bytes, cpu_seconds=30
        ),
        is_small=patch.size <= _SMALL_ARGUMENT_BYTES,
    )
    loaded = files.load(context, patch_paths.wanted)
    work = partial(planning.plan_patch, loaded, patch, context.profile.tool_output.max_bytes)
    # If a file is edited more than once, each edit can multiply what the previous one added.
    is_each_once = len({loaded.files[it].target for it in patch_paths.paths}) == len(patch_paths.paths)
    is_small = is_each_once and _is_small(loaded, patch)
    return loaded, files.run_planner(context, work, loaded.contents.size + patch.size, is_small=is_small)


def _is_small(loaded: LoadedFiles, *given: Payload) -> bool:
    """Return whether an edit is cheap enough to plan in the worker itself.

    New lines take on the file's indentation, and masks expand to secrets, so either can make a small edit
    large.
    """
    return (
        loaded.contents.size <= files.SMALL_BYTES
        and sum(map(len, given)) <= _SMALL_ARGUMENT_BYTES
        and not contains_mask([it.text() for it in given])
        and _LONG_INDENTATION not in loaded.contents.read().translate(_AS_SPACES)
    )


PATCH = Tool(
    "patch",
    "Edit files. In `replace` mode, old_string must occur once in the file at `path`, unless `replace_all` "
    "is set; differences in spacing and in the style of quotes are forgiven, different words are not. In "
    "`patch` mode, a V4A patch changes several files, all or none:\n"
    "*** Begin Patch\n*** Update File: path\n@@ enclosing line\n context\n-old\n+new\n"
    "*** Add File: path\n+line\n*** Delete File: path\n*** Move File: old -> new\n*** End Patch",
    parameters(
        mode=parameter("string", "Which kind of edit.", enum=["replace", "patch"], default="replace"),
        path=path("The file, in replace mode.", minLength=0),
        old_string=parameter("string", "The text to find."),
        new_string=parameter("string", "What to put in its place. Empty to delete it."),
        replace_all=parameter("boolean", "Replace every occurrence.", default=False),
        patch=parameter("string", "The V4A text, in patch mode."),
        cross_profile=CROSS_PROFILE,
    ),
    _run,
    validate=_validate,
    payload_parameters=("patch", "old_string", "new_string"),
    failure_value={"success": False},
    helper_signature=(
        "patch(path, old_string, new_string, replace_all=False) or patch(mode='patch', patch=v4a_text) "
        "-> {success, diff}"
    ),
)
