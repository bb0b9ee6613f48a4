"""Why a rank has come to a header exchange. Ranks that come for different reasons raise `MismatchError`."""

from __future__ import annotations

import enum
import functools

from instep._protocol.must_match import MustMatch, digest

_REASON_BITS = 4


class SyncReason(enum.IntEnum):
    NONE = 0  # a rank with no reason of its own takes part in whatever the others have come for
    BACKWARD = 1
    STEP = 2
    IN_STEP = 3  # after a closure or a hook, or before an inner optimizer
    REPLICATE = 4
    SYNC = 5
    VERIFY = 6
    COLLECTIVE = 7  # on the user's own tensors, as in `instep.gather`
    NO_OP = 8  # lets ranks go on that `Join` has woken in vain
    JOB = 9  # a barrier, `job.any`, a checkpoint
    END_OF_PARTS = 10  # for a rank that finds the others elsewhere, and under --survive
    BATCH = 11  # the sizes or counts of a batch's parts
    FSDP = 12  # before one of FSDP2's own collectives


@functools.lru_cache(64)
def sync_point(reason: SyncReason, subject: str = "") -> MustMatch:
    """Encode where a rank is in the script. The subject tells calls of one kind apart, such as two layers."""
    return MustMatch.of(digest(subject) << _REASON_BITS | reason)


@functools.lru_cache(64)
def reason_of(point: MustMatch) -> SyncReason:
    return SyncReason(point.value & (1 << _REASON_BITS) - 1)


PLAIN_BACKWARD = sync_point(SyncReason.BACKWARD)
