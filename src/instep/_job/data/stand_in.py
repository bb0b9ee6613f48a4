"""How a rank that has run out of parts adds nothing to a batch."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from instep._runtime import Visit, runtime
from instep._tensors.kinds import is_lazy


@dataclasses.dataclass
class Habits:
    """What one loop over the parts has done with earlier batches. A rank with no part goes by it."""

    has_late_collectives: bool = False  # after a backward pass
    needs_every_rank: bool = False  # for a collective or a step
    reads_part: bool = False  # so it may look up what an earlier pass made of that part

    def is_better_left_out(self) -> bool:
        """Say whether a rank that has made no rollout should leave out the loop's body."""
        return self.reads_part and not self.needs_every_rank and not _has_old_gradients()


def _has_old_gradients() -> bool:
    """Say whether gradients are left from an earlier step, which the loop's body may be the one to clear."""
    for replica in runtime.replicas():
        now = replica.observe()
        if any(gradient.any() for gradient in now.chosen(now.present - replica.ledger.fresh)):
            return True
    return False


@contextlib.contextmanager
def adding_nothing(visit: Visit) -> Iterator[None]:
    """Surround a turn that only repeats a part. Its gradients are dropped, and its changes to buffers with a rule."""

    def drop(gradient: torch.Tensor | None) -> torch.Tensor | None:
        # A loss that is made of all ranks' rows counts on every rank, and has left out this one's.
        return None if gradient is None or visit.shares_its_loss else torch.zeros_like(gradient)

    with contextlib.ExitStack() as stack:
        for member in (member for group in runtime.groups for member in group.members):
            if member.replica.options.buffers:
                stack.enter_context(member.buffers.dropping_changes())
            for parameter in member.replica.named_parameters().values():
                if parameter.requires_grad and not is_lazy(parameter):
                    stack.callback(parameter.register_hook(drop).remove)
        yield
