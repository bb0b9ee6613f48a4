"""Gives a newcomer the job's live state: it asks in its `load`, and the members pause between two batches."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from instep._base.errors import DriftError, name_some
from instep._job.checkpoint import saving, together
from instep._job.checkpoint.checkpoint_file import RESERVED
from instep._runtime import Group
from instep._survive import limits
from instep._survive.membership import Membership
from instep._survive.operations import Operations
from instep._survive.roster import Roster
from instep._torch import generators

# What rank 0 sends: a checkpoint's `content`, the models' `gradients`, and the name of the `batches` it has paused in.
Offer = dict[str, Any]
_PARTED = (
    "their weights have come to differ. A newcomer's do so if its steps depend on something that instep.load did not "
    "get, such as a count that sets the learning rate"
)


def pause(
    membership: Membership, operations: Operations, things: dict[str, Any], name: str, is_first_check: bool
) -> None:
    """Check that a newcomer could get all that it needs, and take in those that wait."""
    offer: Offer = {}
    generation = membership.generation
    prepare = functools.partial(_prepare, membership, operations, things, offer, is_first_check)
    is_anyone_waiting: bool = operations.repeat("the check of the state", prepare)
    # After a loss just now, the ranks may be at different points. The newcomers then wait for another batch.
    if is_anyone_waiting and generation == membership.generation:
        membership.change_if_current(_invite)
        operations.regroup(offer | {"batches": name} if offer else None)


def _invite(roster: Roster) -> None:
    roster.move(roster.having("waiting"), "guest")
    roster.generation += 1  # also if they have all died since


def _prepare(
    membership: Membership, operations: Operations, things: dict[str, Any], offer: Offer, is_first_check: bool
) -> bool:
    """Fill in rank 0's offer, and say whether anyone waits for it."""
    with together.meeting("load", things) as meeting:
        limits.check_state(things, meeting.group)
        is_first_check = bool(meeting.where(is_first_check))  # a newcomer that came before it cannot know
        # Gradients that are not averaged yet are weighted for the present number of ranks.
        is_ready = not meeting.where(operations.own_work.unshared())
        if not is_ready and not is_first_check:
            return False
        try:
            content, news = saving.content_of(meeting, things, "could not give its state to a newcomer"), None
        except DriftError:
            if is_first_check:
                raise
            membership.give_up(_PARTED)
        if content is not None:
            # They may be adding up over several batches, and a newcomer's zeros would thin out the mean.
            offer.update(content=content, gradients=[parameter.grad for parameter in _parameters(meeting.group)])
            news = [limits.what_differs(content, is_first_check), membership.lease.change().having("waiting")]
        differing, waiting = meeting.group.control.announce(news, 0)
    if differing:
        fix = "Keep it equal on all ranks. Batches gives each part its own random numbers, without seed_each_rank."
        limits.refuse(f"each rank has its own state of {name_some(differing)}, which would die with it", fix)
    return bool(waiting) and is_ready


def _parameters(group: Group) -> list[Tensor]:
    models = [replica.scan.root() for replica in group.replicas]
    return [parameter for model in models if model is not None for parameter in model.parameters()]


def arrive(group: Group, offer: Offer) -> None:
    """Take what `load` has not set, or what the newcomer's way to its first batch may have changed."""
    generators.set_state(offer["generators"])
    parameters, gradients = _parameters(group), offer["gradients"]
    if len(parameters) != len(gradients):
        fault = (
            f"the job's replicated models have {len(gradients)} parameters by now, and a newcomer's {len(parameters)}"
        )
        limits.refuse(fault, "Build them from the loaded state, as a run that resumes must.")
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = None if gradient is None else gradient.to(parameter.device)


def kept_for_arrival(offer: Offer) -> Offer:
    """Give the offer without its content, which is large, and which `load` has taken."""
    first = offer["content"][RESERVED]["generators"][0]
    return {"batches": offer["batches"], "gradients": offer["gradients"], "generators": first}
