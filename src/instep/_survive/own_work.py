"""Keeps track of what each rank alone holds, since that is lost with it."""

from __future__ import annotations

from instep._engine.group import ReplicaGroup
from instep._protocol.sync_points import SyncReason
from instep._tensors.kinds import is_lazy
from instep._torch.tensors import versions
from instep._utils.errors import warn


class OwnWork:
    def __init__(self, group: ReplicaGroup) -> None:
        self._group = group
        self._doubts_logs, self._has_warned = False, False
        self.note_buffers_combined()

    def _buffer_versions(self) -> list[object]:
        ruled = [
            buffer
            for replica in self._group.replicas
            if replica.options.buffers
            for name, buffer in replica.scan.buffers(with_non_persistent=True).items()
            if replica.combining_rule_for(name) and not is_lazy(buffer)
        ]
        return [*map(id, ruled), *versions(ruled)]

    def note_buffers_combined(self) -> None:
        self._combined = self._buffer_versions()

    def unshared(self) -> str:
        """Name what the ranks hold for the next step and have not shared, if there is anything."""
        replicas = self._group.replicas
        if any(each.gradient_state.had_no_sync or each.gradient_state.pending for each in replicas):
            return "gradients that were not averaged yet"
        owes_buffers = any(model.owes_buffers and model.options.buffers for model in self._group.agreed.models)
        return "changes to buffers with a rule" if owes_buffers or self._combined != self._buffer_versions() else ""

    def half_overwritten(self) -> str:
        """Name what the last round may have been overwriting in place when a rank was lost."""
        decision = self._group.last_decision
        if decision is not None and decision.averages:
            return "gradients that were averaged outside the parts"
        if decision is not None and any(work.copies_buffers for work in decision.models):
            return "buffers that were being copied"
        may_heal = any(replica.options.on_drift == "heal" for replica in self._group.replicas)
        return (
            "weights that may have been healed" if may_heal and decision and decision.reason == SyncReason.STEP else ""
        )

    def note_loss(self) -> None:
        self._doubts_logs = True

    def before_collective(self) -> None:
        if self._doubts_logs and not self._has_warned:
            self._has_warned = True
            warn(
                "a rank was lost, so sums that the ranks keep for themselves lack its parts, or count some twice. "
                "For a log that stays right, return the values from the function of batch.backward or batch.map."
            )
