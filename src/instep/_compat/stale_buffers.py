"""Warns of buffers that were set outside a forward pass, which stock DDP would now copy from rank 0.

The drop-in does that only in training, for buffers that it has seen differ, so that one rank may run it alone.
"""

from __future__ import annotations

import torch

from instep._base.errors import name_some, warn
from instep._runtime import Group, Replica


def check(group: Group, replica: Replica) -> None:
    member = group.member_of(replica)
    written, all_alike = member.buffers.written_since_marked()
    if not written:
        return
    case, names = f"buffers of model {member.number}", name_some(list(written))
    fix = (
        "Stock DDP would have copied rank 0's before this forward pass, but instep copies them after backward. "
        "Call instep.sync(model) on every rank after you set them."
    )
    if torch.is_grad_enabled() and replica.scan.root().training:  # type: ignore[union-attr]
        text = f"buffers of {replica.title} were set to different values on the ranks: {names}. {fix}"
        group.doubts.post(case, written.values(), lambda: text)
    elif not (all_alike and replica.has_written_weights()):  # as after `load_state_dict`
        # No backward may follow, so the ranks cannot compare.
        text = f"buffers of {replica.title} were set outside its forward pass, and may differ between the ranks"
        if group.doubts.warn_alone(case, text):
            warn(f"{text}: {names}. {fix}")
