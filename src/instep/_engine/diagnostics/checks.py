"""The diagnostics of one process, and their exchange between the ranks."""

from __future__ import annotations

from instep._engine.diagnostics.same_seed import SameSeedCheck
from instep._engine.diagnostics.sampler_epochs import SamplerEpochCheck
from instep._engine.diagnostics.unreplicated import UnreplicatedParameters
from instep._transport.control import ControlPlane


class Diagnostics:
    """All checks for common mistakes. Each makes a report for this rank, and then compares all ranks' reports."""

    def __init__(self) -> None:
        self.sampler_epochs = SamplerEpochCheck()
        self.same_seed = SameSeedCheck()
        self.unreplicated = UnreplicatedParameters()  # compared at any header exchange, since there may be no model

    def has_reports(self, world_size: int) -> bool:
        """Say whether this rank has anything to compare in a group of this size."""
        return self.sampler_epochs.has_report(world_size) or self.same_seed.has_report()

    def compare_reports(self, control: ControlPlane) -> None:
        """Gather all ranks' reports after a gradient sync, so that all warn or raise alike. Collective."""
        reports = control.gather_by_rank([self.sampler_epochs.report(control.world_size), self.same_seed.report()])
        self.sampler_epochs.compare({rank: report[0] for rank, report in reports.items()})
        self.same_seed.compare({rank: report[1] for rank, report in reports.items()})
