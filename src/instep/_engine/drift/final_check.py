"""Compares all weights once more when the process, or its process group, ends.

The rolling checksums would miss a drift in a run's last steps. But by now, one rank may have loaded other weights on
purpose, for an evaluation or an export. So two things are left out:

- a weight whose version counter shows a write after the last step;
- a whole model whose sentinel (see `rolling`) was equal at the last step and differs now. That shows a later write
  through `.data`, which no version counter sees.
"""

from __future__ import annotations

import contextlib
import math
import sys

from instep._engine.drift import diagnosis
from instep._engine.drift.rolling import FinalReport
from instep._engine.group import ReplicaGroup
from instep._engine.managed_model import ManagedModel
from instep._utils.errors import DriftError, InstepError, warn
from instep._utils.exit_status import override_exit_status

_TIMEOUT_S = 10.0  # a rank with more to do is not waited for, since it may be waiting for this one


def run(group: ReplicaGroup) -> None:
    """Run the check. On a drift, print the error and set the exit status, since no caller could catch it."""
    link, models = group.link, [model for model in group.models if model.checksums.checks]
    is_failing = hasattr(sys, "last_value") or isinstance(sys.exc_info()[1], Exception | KeyboardInterrupt)
    if link is None or group.closed or link.waiter.monitor.failure or is_failing:
        return
    if not models and not group.diagnostics.unreplicated.has_report_for(group.control):
        return
    link.waiter.set_timeout(min(link.waiter.timeout, _TIMEOUT_S))
    with contextlib.suppress(InstepError):
        try:
            with group.collective_scope():
                own = [model.final_report() for model in models]
                if group.optional_barrier("the end of the program"):  # this also compares unreplicated parameters
                    for model, *reports in zip(models, *group.control.gather(own), strict=True):
                        by_rank = zip(group.control.global_ranks, reports, strict=True)
                        _compare(model, {rank: report for rank, report in by_rank if report})
        except DriftError as error:
            sys.stderr.write(f"instep.DriftError: {error}\n")
            override_exit_status(1)


def _compare(model: ManagedModel, by_rank: dict[int, FinalReport]) -> None:
    """Raise or warn if the ranks' reports show weights that differ by more than rounding."""
    if len(reports := list(by_rank.values())) < 2:
        return
    first, differing = reports[0], {}
    for name in sorted(set.intersection(*(set(report["weights"]) for report in reports))):
        checksums, sums, tolerances = zip(*(report["weights"][name] for report in reports), strict=True)
        if len(set(checksums)) > 1 and not all(math.isclose(own, sums[0], abs_tol=tolerances[0]) for own in sums):
            differing[name] = checksums
    equal_at_last_step = all(report["pending"] == first["pending"] for report in reports)
    if not differing or (equal_at_last_step and first["sentinel"] in differing):
        return
    text = (
        f"at the end of the program, the ranks' copies of {model.replica.title} have drifted apart.\n"
        f"{diagnosis.outlier_table(list(by_rank), differing)}\n"
        "Something changed a weight's or a gradient's .data on some ranks only, late in the run. Do that on every "
        "rank. If it is done on purpose after training, first call instep.release(model)."
    )
    if model.replica.options.on_drift == "raise":
        raise DriftError(text)
    warn(text)
