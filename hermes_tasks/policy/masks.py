"""Blocks a call that could overwrite a secret with its mask.

A model sees secrets only as masks, so text that it copies from a result may contain one.
"""

from hermes_tasks.masking.masker import Masker
from hermes_tasks.policy.calls import ToolCall
from hermes_tasks.policy.findings import Finding

_HOLDS_A_MASK = (
    "The arguments hold the mask of a secret, which would take the real value's place. Only patch and "
    "write_file can quote a mask, in the text of the file that it is from. A command or a program has to "
    "read the value from its file or variable."
)


def review(call: ToolCall, mask: Masker) -> list[Finding]:
    arguments: object = call.arguments
    # These tools restore the real values in a file's content, so only the paths need checking.
    if call.tool in ("patch", "write_file"):
        headers = [it for it in call.arguments.get("patch", "").splitlines() if it.startswith("***")]
        arguments = [call.arguments.get("path"), *headers]
    return [Finding("block", _HOLDS_A_MASK)] if mask.contains_secret_mask(arguments) else []
