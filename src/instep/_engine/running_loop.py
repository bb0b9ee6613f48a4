"""All that the engine knows about a loop over a batch's parts. `instep._parts` runs the loop itself."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NoReturn

from instep._engine.model.replica import Replica
from instep._transport.control import ControlPlane
from instep._utils.errors import RefusalError

_USE_THE_WHOLE_BATCH = (
    "Return what it needs from the function of batch.map or batch.backward, and use the whole batch's result "
    "afterwards. For a mean over tokens, pass count= to instep.Batches. Or leave out `parts`, as SyncBatchNorm needs."
)


@dataclass
class RunningLoop:
    # What the loop tells the engine.
    batch: str  # its name, in the same words on all ranks
    control: ControlPlane  # identifies the group that shares the batch
    ranks: list[int]  # of that group, numbered as in the whole job
    has_fixed_parts: bool  # `parts=` was given, so a rank may have any number of them
    leaves_ranks_out: bool  # some ranks have no part
    launches_buckets: bool = False  # in the coming backward pass. Only those of a rank's last part are final

    # What the engine tells the loop. It does not sync after a part's backward pass, so the loop does at its end.
    reached: set[Replica] = field(default_factory=set)  # by a backward pass
    to_sync: set[Replica] = field(default_factory=set)  # all that were outside `no_sync` during one
    under_no_sync: bool = False  # some were not
    cleared_gradients: bool = False  # a pass began from gradients that were cleared or edited
    has_called_collectives: bool = False

    def check_collective(self, control: ControlPlane, doing: str) -> None:
        """Raise if a part may not make this collective call."""
        self.has_called_collectives = True
        self.refuse_if_shared(control.global_ranks, doing)
        if self.leaves_ranks_out and control is not self.control and self._is_shared_by(control.global_ranks):
            raise RefusalError(
                f"{doing} needs ranks that have none of this batch's parts, and is on another process group than the "
                "batch.\nUse one process group for both, or pass drop_last=True to instep.Batches."
            )

    def refuse_if_shared(self, ranks: Collection[int], doing: str) -> None:
        """Raise if a collective call among these ranks would mix different parts of the batch."""
        if self.has_fixed_parts and self._is_shared_by(ranks):
            raise RefusalError(
                f"{doing} is collective, and runs inside one of a batch's parts, so its result would depend on the "
                f"number of ranks.\n{_USE_THE_WHOLE_BATCH}"
            )

    def _is_shared_by(self, ranks: Collection[int]) -> bool:
        # Ranks that hold slices of one model, as in tensor parallelism, each have a `Batches` of their own.
        ours, theirs = set(self.ranks), set(ranks)
        return ours == theirs or len(ours & theirs) > 1


def refuse_in_part(doing: str) -> NoReturn:
    raise RefusalError(
        f"{doing} ran inside one of a batch's parts, where the gradient is not yet the whole batch's.\n"
        "Step after batch.backward, and clip there too. Between two steps, call batch.backward again."
    )
