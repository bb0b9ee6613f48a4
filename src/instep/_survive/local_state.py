"""Knows whether the ranks hold state that they have not synced, which would be lost with any one of them."""

from __future__ import annotations

from instep._engine.group import ReplicaGroup
from instep._protocol.sync_points import SyncReason
from instep._tensors.kinds import is_lazy
from instep._torch.tensors import versions
from instep._utils.errors import warn


class RankLocalState:
    """Describes this rank's unsynced state. All ranks run the same script, so a lost rank held the like."""

    def __init__(self, group: ReplicaGroup) -> None:
        self._group = group
        self.has_lost_a_rank, self._has_warned = False, False
        self.mark_buffers_synced()

    def _buffer_versions(self) -> list[object]:
        """Return a value that changes whenever a buffer with a combining rule is written or replaced."""
        buffers = [
            buffer
            for replica in self._group.replicas
            if replica.options.buffers
            for name, buffer in replica.scan.buffers(with_non_persistent=True).items()
            if replica.combining_rule_for(name) and not is_lazy(buffer)
        ]
        return [*map(id, buffers), *versions(buffers)]

    def mark_buffers_synced(self) -> None:
        self._synced_versions = self._buffer_versions()

    def unsynced(self) -> str:
        """Describe what the ranks hold for the next step and have not synced. The text is empty if all is synced."""
        replicas = self._group.replicas
        if any(each.gradient_state.had_no_sync or each.gradient_state.pending for each in replicas):
            return "gradients that were not averaged yet"
        owes_buffers = any(model.owes_buffers and model.options.buffers for model in self._group.agreed.models)
        if owes_buffers or self._synced_versions != self._buffer_versions():
            return "changes to buffers with a rule"
        return ""

    def half_overwritten(self) -> str:
        """Describe what the last gradient sync may have been overwriting in place when a rank was lost, if anything."""
        decision = self._group.last_decision
        if decision is None:
            return ""
        if decision.averages:
            return "gradients that were averaged outside the parts"
        if any(work.copies_buffers for work in decision.models):
            return "buffers that were being copied"
        may_heal = any(replica.options.on_drift == "heal" for replica in self._group.replicas)
        return "weights that may have been healed" if may_heal and decision.reason == SyncReason.STEP else ""

    def warn_once_after_loss(self) -> None:
        """Warn before the script reduces values of its own, which may be running sums that a lost rank spoiled."""
        if self.has_lost_a_rank and not self._has_warned:
            self._has_warned = True
            warn(
                "a rank was lost, so sums that the ranks keep for themselves lack its parts, or count some twice. "
                "For a log that stays right, return the values from the function of batch.backward or batch.map."
            )
