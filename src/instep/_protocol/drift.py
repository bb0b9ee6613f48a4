"""The header fields of the check for weights that differ between the ranks, and the schedule of that check."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from instep._protocol.masks import NOTHING, ModelMask
from instep._protocol.must_match import MustMatch, MustMatchDigest
from instep._protocol.sync_points import SyncReason

# After so many backward passes with no optimizer step, the script is taken to update its weights by hand. The second
# limit serves a hook that uses up each gradient, so that none is ever seen to be cleared.
_MOST_CLEARED_PASSES, _MOST_PASSES = 12, 64
_CHECKS_PER_CHECKSUM = 3  # it is compared at the next check, so a fault in all weights is found within 5


class DriftFields(NamedTuple):
    may_differ: bool = False  # on purpose, or the user has been warned already
    cleared_gradients: bool = False  # this backward pass began from gradients that were cleared or edited
    wrote_in_backward: bool = False  # to the weights
    checksum_is_late: bool = False  # the device has not finished the one that is due
    checksum: MustMatch = MustMatchDigest()  # of a slice of the weights
    written: ModelMask = NOTHING  # weights, outside an optimizer step


class DriftSchedule(NamedTuple):
    """Chooses the syncs at which the weights are checked.

    Weights may differ on purpose between two backward passes, and between two steps on the same gradients. So the usual
    moment is the first optimizer step on new gradients.
    """

    just_stepped: bool = False  # no gradient has been averaged since
    passes: int = 0  # backward passes since the last step
    cleared_passes: int = 0  # those of them that began from cleared or edited gradients
    checks: int = 0

    def is_due(self, reason: SyncReason, averages: bool, models: Sequence[DriftFields]) -> bool:
        if reason == SyncReason.BACKWARD:
            updates_by_hand = self.cleared_passes >= _MOST_CLEARED_PASSES or self.passes >= _MOST_PASSES
            return updates_by_hand or any(model.wrote_in_backward for model in models)
        return reason == SyncReason.STEP and (not self.just_stepped or averages)

    @property
    def starts_checksum(self) -> bool:
        """Whether the next check starts a checksum, which also covers all weights that were written outside a step."""
        return self.checks % _CHECKS_PER_CHECKSUM == 0

    def after_sync(
        self, reason: SyncReason, averages: bool, models: Sequence[DriftFields], has_checked: bool
    ) -> DriftSchedule:
        if reason == SyncReason.STEP:
            return DriftSchedule(just_stepped=True, checks=self.checks + has_checked)
        return DriftSchedule(
            just_stepped=self.just_stepped and not averages,
            passes=self.passes + (reason == SyncReason.BACKWARD),
            cleared_passes=self.cleared_passes + any(model.cleared_gradients for model in models),
            checks=self.checks + has_checked,
        )
