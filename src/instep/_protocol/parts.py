"""The header fields of a rank that has run all its parts (microbatches) of a batch."""

from __future__ import annotations

from typing import NamedTuple

from instep._protocol.must_match import MustMatch, MustMatchDigest
from instep._protocol.sync_points import SyncReason, sync_point

AFTER_PARTS = sync_point(SyncReason.BACKWARD, "after the parts")  # of a rank that has gradients to sum
COLLECTIVE_IN_A_PART = sync_point(SyncReason.COLLECTIVE, "to the ranks without a part")  # which must take part too


class PartsFields(NamedTuple):
    ended: bool = False  # this rank is at the end of its loop over the parts
    trained: bool = False  # a part has had a backward pass
    under_no_sync: bool = False
    reached_other_groups: bool = False  # models on another process group have gradients to average
    has_outputs: bool = False  # to be joined
    outputs: MustMatch = MustMatchDigest()  # their structure and shapes
    has_denominators: bool = False  # of its parts' losses, which the ranks then compare
    loss_type: MustMatch = MustMatch()  # its dtype and device type
    rng: MustMatch = MustMatchDigest()  # what the script has drawn from the global RNGs since the last batch
