"""Gives a newcomer the job's live state: it asks in its `load`, and the members pause between two batches."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from instep._checkpoint.gathering import reconcile_and_gather
from instep._checkpoint.job_ranks import all_ranks
from instep._engine.group import ReplicaGroup
from instep._survive import limits
from instep._survive.membership import Membership
from instep._survive.operations import Operations
from instep._survive.other_batches import OtherBatches
from instep._survive.roster import Roster
from instep._utils.errors import DriftError

# What rank 0 sends: a checkpoint's `content`, the name of the `batches` that it has paused in, the places of the
# `other batches`, and of the replicated models their `gradients`, `ledgers` and the `weights` that the content lacks.
Offer = dict[str, Any]
_PARTED = (
    "their weights have come to differ. A newcomer's do so if its steps depend on something that instep.load did not "
    "get, such as a count that sets the learning rate"
)


def pause(
    membership: Membership,
    operations: Operations,
    things: dict[str, Any],
    others: OtherBatches,
    name: str,
    is_first_check: bool,
) -> None:
    """Check that a newcomer could get all that it needs, and take in those that wait."""
    offer: Offer = {}
    generation = membership.generation
    prepare = functools.partial(_prepare, membership, operations, things, offer, is_first_check)
    is_anyone_waiting: bool = operations.repeat("the check of the state", prepare)
    # After a loss just now, the ranks may be at different points. The newcomers then wait for another batch.
    if is_anyone_waiting and generation == membership.generation:
        if offer:
            offer |= {"batches": name, "other batches": others.states(things.values())}
        membership.change_if_current(_invite)
        operations.regroup(offer or None)


def _invite(roster: Roster) -> None:
    roster.move(roster.having("waiting"), "guest")
    roster.generation += 1  # also if they have all died since


def _prepare(
    membership: Membership, operations: Operations, things: dict[str, Any], offer: Offer, is_first_check: bool
) -> bool:
    """Fill in rank 0's offer, and say whether anyone waits for it."""
    with all_ranks("load", things) as exchange:
        limits.check_state(things, exchange.group)
        is_first_check = bool(exchange.where(is_first_check))  # a newcomer that came before it cannot know
        # Gradients that are not averaged yet are weighted for the present number of ranks.
        is_ready = not exchange.where(operations.own_work.unshared())
        if not is_ready and not is_first_check:
            return False
        try:
            failure = "could not give its state to a newcomer"
            content, news = reconcile_and_gather(exchange, things, failure, heals_rounding=False), None
        except DriftError:
            if is_first_check:
                raise
            membership.give_up(_PARTED)
        if content is not None:
            # They may be adding up over several batches, and a newcomer's zeros would thin out the mean.
            offer.update(content=content, gradients=[parameter.grad for parameter in _parameters(exchange.group)])
            offer["ledgers"] = [
                each.gradient_state.serialize(each.read_gradients()) for each in exchange.group.replicas
            ]
            is_lacking = limits.lacking_in(things)  # a frozen model may have got its weights from rank 0
            offer["weights"] = {name: each.data for name, each in _tensors(exchange.group).items() if is_lacking(each)}
            news = [limits.what_differs(content, is_first_check), membership.lease.change().having("waiting")]
        differing, waiting = exchange.group.control.broadcast(news, 0)
    if differing:
        limits.refuse_differing(differing)
    return bool(waiting) and is_ready


def _parameters(group: ReplicaGroup) -> list[Tensor]:
    models = [replica.scan.root() for replica in group.replicas]
    return [parameter for model in models if model is not None for parameter in model.parameters()]


def _tensors(group: ReplicaGroup) -> dict[str, Tensor]:
    return {
        f"{number}.{name}": tensor
        for number, replica in enumerate(group.replicas)
        for name, tensor in (replica.named_parameters() | replica.scan.buffers()).items()
    }


class Arrival:
    """A newcomer's state. It is loaded again at the first batch, since the way there may reset a meter or the like."""

    def __init__(self, offer: Offer, things: dict[str, Any], read: Callable[[Any], dict[str, Any]]) -> None:
        self.batches: str = offer["batches"]
        self._offer, self._things, self._read = offer, things, read

    def load(self, group: ReplicaGroup) -> dict[str, Any]:
        # Other things may keep the very lists and tensors that they are given.
        large = {name for name, thing in self._things.items() if isinstance(thing, nn.Module | Optimizer)}
        content = self._offer["content"].items()
        values = self._read({name: state if name in large else copy.deepcopy(state) for name, state in content})
        for name, own in _tensors(group).items():
            if (sent := self._offer["weights"].get(name)) is not None and sent.shape == own.shape:
                own.data.copy_(sent)
        return values

    def finish(self, group: ReplicaGroup, others: OtherBatches) -> None:
        self.load(group)
        others.load(self._offer["other batches"])
        parameters, gradients = _parameters(group), self._offer["gradients"]
        if len(parameters) != len(gradients):
            limits.refuse(
                f"the job's replicated models have {len(gradients)} parameters by now, and a newcomer's "
                f"{len(parameters)}",
                "Build them from the loaded state, as a run that resumes must.",
            )
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        # Or this rank alone would doubt those gradients, and call the others to a meeting before it clips them.
        for replica, knowledge in zip(group.replicas, self._offer["ledgers"], strict=False):
            replica.gradient_state.deserialize(replica.read_gradients(), knowledge)
