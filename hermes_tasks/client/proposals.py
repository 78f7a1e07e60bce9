"""Applies a proposal."""

import uuid
from typing import NamedTuple

from hermes_tasks.client.approvals import OnApproval
from hermes_tasks.client.call_core import CallCore
from hermes_tasks.client.context import ClientContext
from hermes_tasks.client.submission import Submitter
from hermes_tasks.common.text import shorten
from hermes_tasks.model.errors import UnknownCallError
from hermes_tasks.store import calls


class AppliedProposal(NamedTuple):
    call: CallCore
    is_new: bool
    """False if the call is that of an earlier request to apply the proposal."""


def apply_proposal(
    context: ClientContext, proposal_id: str, on_approval: OnApproval | None = None
) -> AppliedProposal:
    """Submit the call that applies a proposal, unless there is one. `on_approval` is set for its session."""
    store, shown_id = context.store, shorten(proposal_id)
    request = calls.call_for_proposal(store, proposal_id, str(uuid.uuid4()))
    if on_approval is not None and isinstance(request, calls.NewCall):
        context.callbacks.on_approval[request.session] = on_approval
    context.callbacks.start_dispatchers()
    if isinstance(request, str):  # the id of the call that has already applied it
        if not calls.exists(store, request):
            raise UnknownCallError(
                f"The proposal '{shown_id}' was applied by the call {request}, whose result has expired."
            )
        return AppliedProposal(CallCore(context, request), is_new=False)
    if request is None or (submission := Submitter(store, request, "").send()).outcome == "no_session":
        raise UnknownCallError(
            f"There is no proposal '{shown_id}'. One lasts a day, while its session is open."
        )
    return AppliedProposal(CallCore(context, submission.id, submission.refusal), submission.id == request.id)
