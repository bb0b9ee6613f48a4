"""Collects the job's live state between two batches, and loads it on a joining rank."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypedDict

from torch import Tensor, nn
from torch.optim import Optimizer

from instep._checkpoint.gathering import reconcile_and_gather
from instep._checkpoint.job_ranks import all_ranks
from instep._engine.group import ReplicaGroup
from instep._survive import refusals
from instep._survive.batch_positions import BatchPositions, Positions
from instep._survive.membership import Membership
from instep._survive.operations import Operations
from instep._survive.roster import Roster
from instep._utils.errors import DriftError

_DIVERGED = (
    "their weights have come to differ. A joining rank's do so if its steps depend on something that instep.load did "
    "not get, such as a count that sets the learning rate"
)


class LiveState(TypedDict, total=False):
    """What rank 0 sends a joining rank. It is empty on the other members."""

    content: dict[str, Any]  # what `instep.save` would write
    batches_name: str  # the keyword in `instep.load` of the `Batches` at whose next batch the members wait
    batch_positions: Positions  # of the `Batches` that `instep.load` did not get
    gradients: list[Tensor | None]  # of the replicated models' parameters
    gradient_states: list[Any]  # one for each replicated model
    weights: dict[str, Tensor]  # the replicated parameters and buffers that are not in the content


def check_state_and_admit(
    membership: Membership,
    operations: Operations,
    things: dict[str, Any],
    positions: BatchPositions,
    batches_name: str,
    is_first_check: bool,
) -> None:
    """Check that a joining rank could get all that it needs, and admit those that wait. All members call this."""
    state, generation = LiveState(), membership.generation
    can_admit: bool = operations.repeat(
        "the check of the state", lambda: _check_and_collect(membership, operations, things, state, is_first_check)
    )
    # If a rank was lost just now, the members may be at different points. The joining ranks then wait for a batch.
    if can_admit and generation == membership.generation:
        if state:
            state["batches_name"], state["batch_positions"] = batches_name, positions.collect(things.values())
        membership.update_roster_if_current(_admit_waiting)
        operations.regroup(state or None)


def _admit_waiting(roster: Roster) -> None:
    roster.move(roster.in_state("waiting"), "receiving")
    roster.generation += 1  # the members regroup even if the waiting ranks have all died since


def _check_and_collect(
    membership: Membership, operations: Operations, things: dict[str, Any], state: LiveState, is_first_check: bool
) -> bool:
    """Compare the members' states, and fill in `state` on rank 0. Return whether a rank waits and can join now."""
    with all_ranks("load", things) as ranks:
        group = ranks.group
        refusals.check_trained_state(things, group)
        is_first_check = bool(ranks.where(is_first_check))  # a rank that joined before the first check cannot know
        # Gradients that are not averaged yet are weighted for the present number of ranks.
        is_synced = not ranks.where(operations.local_state.unsynced())
        if not is_synced and not is_first_check:
            return False
        try:
            failure = "could not give its state to a joining rank"
            content = reconcile_and_gather(ranks, things, failure, heals_rounding=False)
        except DriftError:
            if is_first_check:
                raise
            membership.restart_all(_DIVERGED)
        findings = None
        if content is not None:  # on rank 0
            state["content"] = content
            # The gradients may be accumulating over several batches, and a joining rank's zeros would dilute them.
            state["gradients"] = [parameter.grad for parameter in _parameters(group)]
            state["gradient_states"] = [each.gradient_state.serialize(each.read_gradients()) for each in group.replicas]
            # A frozen model that `load` did not get may have got its weights from rank 0.
            is_missing = refusals.missing_from(things)
            state["weights"] = {name: each.data for name, each in _named_tensors(group).items() if is_missing(each)}
            differing = refusals.differing_between_ranks(content, with_rngs=is_first_check)
            findings = [differing, membership.lease.read_roster().in_state("waiting")]
        differing, waiting = group.control.broadcast(findings, 0)
    if differing:
        refusals.refuse_differing(differing)
    return bool(waiting) and is_synced


def _parameters(group: ReplicaGroup) -> list[Tensor]:
    models = [replica.scan.root() for replica in group.replicas]
    return [parameter for model in models if model is not None for parameter in model.parameters()]


def _named_tensors(group: ReplicaGroup) -> dict[str, Tensor]:
    return {
        f"{number}.{name}": tensor
        for number, replica in enumerate(group.replicas)
        for name, tensor in (replica.named_parameters() | replica.scan.buffers()).items()
    }


class ReceivedState:
    """The live state on a joining rank.

    It is loaded in `instep.load`, and again at the first batch, since the code in between may reset a meter, say.
    """

    def __init__(self, state: LiveState, things: dict[str, Any], read: Callable[[Any], dict[str, Any]]) -> None:
        self.batches_name = state["batches_name"]
        self._state, self._things, self._read = state, things, read

    def load(self, group: ReplicaGroup) -> dict[str, Any]:
        """Load the checkpoint's content and the other weights, and return what `instep.load` would."""
        # Models and optimizers are too large to copy. Other things may keep and change the very lists that they get.
        large = {name for name, thing in self._things.items() if isinstance(thing, nn.Module | Optimizer)}
        content = self._state["content"].items()
        values = self._read({name: state if name in large else copy.deepcopy(state) for name, state in content})
        for name, own in _named_tensors(group).items():
            if (sent := self._state["weights"].get(name)) is not None and sent.shape == own.shape:
                own.data.copy_(sent)
        return values

    def load_at_first_batch(self, group: ReplicaGroup, positions: BatchPositions) -> None:
        """Load everything, including the gradients and the positions of the other `Batches`."""
        self.load(group)
        positions.load(self._state["batch_positions"])
        parameters, gradients = _parameters(group), self._state["gradients"]
        if len(parameters) != len(gradients):
            refusals.refuse(
                f"the job's replicated models have {len(gradients)} parameters by now, and a joining rank's "
                f"{len(parameters)}",
                "Build them from the loaded state, as a run that resumes must.",
            )
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        # Otherwise this rank alone would take those gradients for edited, and exchange headers before it clips them.
        for replica, serialized in zip(group.replicas, self._state["gradient_states"], strict=False):
            replica.gradient_state.deserialize(replica.read_gradients(), serialized)
