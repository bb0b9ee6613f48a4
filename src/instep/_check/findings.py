"""What the checker can find, in words."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from instep._check.journal import Line


class Cause(NamedTuple):
    code: str
    message: str  # `{detail}` is the probe's
    fix: str
    under_run: str


_CURES = "instep run cures this."
_NO_CURE = "instep run does not cure this."
_NAMES_IT = "instep run does not cure this, but reports it."
_REWRAP = "Make the change before wrapping. Or wrap the inner module in a new DistributedDataParallel after it."

CAUSES = {
    "bypass": Cause(
        "bypassed-wrapper",
        "This call enters the model around its DistributedDataParallel wrapper, so the gradients reached the "
        "optimizer without being averaged.{detail}",
        "Call the wrapper itself, and let the model's forward() choose the method.",
        _CURES,
    ),
    "bypass of DataParallel": Cause(
        "bypassed-wrapper",
        "This call enters the model around its nn.DataParallel wrapper, so the batch is not split, and one "
        "device computes all of these gradients.{detail}",
        "Call the wrapper itself, and let the model's forward() choose the method.",
        "instep run does not cure this, but instep.DataParallel does.",
    ),
    "untracked": Cause(
        "untracked-parameter",
        "These parameters were {detail} here, after wrapping. DDP does not average their gradients.",
        _REWRAP,
        _CURES,
    ),
    "never wrapped": Cause(
        "unsynced-step",
        "This step uses each rank's own gradients: no DistributedDataParallel wraps these parameters.",
        "Wrap their module in DistributedDataParallel, or all-reduce the gradients before the step.",
        "instep run does not cure this, but instep.replicate on that module does.",
    ),
    "no_sync": Cause(
        "unsynced-step",
        "This step uses each rank's own gradients: the last batch before it ran under no_sync().",
        "Run the last forward and backward before each step outside no_sync(), also at the end of an epoch.",
        _CURES,
    ),
    "by hand": Cause(
        "unsynced-step",
        "This step uses gradients that were assigned by hand, which DDP does not see.",
        "All-reduce them before the step, or let backward() compute them.",
        _CURES,
    ),
    "edited": Cause(
        "unsynced-step",
        "This step uses gradients that were changed after DDP had averaged them, and not alike on all ranks.",
        "Make the same change on every rank, or all-reduce the gradients after it.",
        "instep run cures this, unless the change goes through .grad.data, which it reports as drift.",
    ),
    "second backward": Cause(
        "unsynced-step",
        "This step uses the gradients of a second backward{detail}. DDP averages only the first after a forward.",
        "Sum the losses and call backward() once, or run the wrapper's forward again before each backward.",
        _CURES,
    ),
    "stale": Cause(
        "stale-optimizer",
        "These parameters are replaced here, but the optimizer that steps{detail} still holds the old ones. "
        "The new ones never learn.",
        "Build the optimizer after the replacement, or put the new parameters in its param_groups.",
        _NAMES_IT,
    ),
    "weights": Cause(
        "replica-drift",
        "After this step the weights differ between ranks, though their gradients did not.",
        "Change weights, load checkpoints and step the optimizer alike on every rank, or broadcast afterwards.",
        _NAMES_IT,
    ),
    "weights after join": Cause(
        "replica-drift",
        "After this step the weights differ between ranks. join() aligned them, but not the optimizers' state.",
        "Broadcast the optimizer's state after join(), or give all ranks the same number of batches.",
        _CURES,
    ),
    "rates": Cause(
        "replica-drift",
        "At this step the learning rates differ between ranks: {detail}.",
        "Step the scheduler on every rank, and all-reduce any value that it decides by.",
        _NAMES_IT,
    ),
    "different calls": Cause(
        "collective-mismatch",
        "The ranks are in different collectives, so they hang or mix unrelated tensors.\n{detail}",
        "Make the same collective calls in the same order on every rank. Evaluate on one rank through .module.",
        "instep run keeps DDP's own collectives apart from yours, and does not cure a mismatch among yours.",
    ),
    "different order": Cause(
        "collective-mismatch",
        "The ranks reduce their wrappers in different orders, so one model's gradients meet another's.\n{detail}",
        "Call the wrappers in the same order on every rank, or give each its own process group.",
        _CURES,
    ),
    "absent": Cause(
        "collective-mismatch",
        "A rank never arrives at a collective in which the others wait.\n{detail}",
        "Make the same calls on every rank. Give all the same number of batches, or train inside join().",
        _NAMES_IT,
    ),
    "unused": Cause(
        "unused-parameter",
        "This backward gives these parameters no gradient, so DDP does not finish averaging. Its next forward "
        'raises "Expected to have finished reduction".',
        "Pass find_unused_parameters=True, or freeze or remove these parameters before wrapping.",
        _CURES,
    ),
    "same order": Cause(
        "sampler-epoch",
        "This loop goes through a shuffling DistributedSampler again at epoch {detail}, so the order repeats.",
        "Call sampler.set_epoch(epoch) before each pass.",
        "instep run does not cure this, but instep.DistributedSampler does.",
    ),
    "same data": Cause(
        "same-data",
        "All ranks were fed identical batches, {detail}, so they do the work of one.",
        "Give the loader a DistributedSampler, or seed the data by rank.",
        _NO_CURE,
    ),
    "prefix": Cause(
        "checkpoint-prefix",
        "This load_state_dict(strict=False) loaded nothing, because of the prefix 'module.': {detail}.",
        "Save and load through ddp.module, or add or strip the prefix.",
        _NO_CURE,
    ),
}


@dataclass
class Finding:
    cause: Cause
    line: Line
    detail: str = ""
    evidence: str = ""
    ranks: set[int] = field(default_factory=set)
    parameters: dict[str, None] = field(default_factory=dict)  # a set that keeps the model's order
    other_lines: list[Line] = field(default_factory=list)

    @property
    def message(self) -> str:
        return self.cause.message.format(detail=self.detail)

    def as_json(self) -> dict[str, object]:
        return {
            "code": self.cause.code,
            "file": self.line[0],
            "line": self.line[1],
            "ranks": sorted(self.ranks),
            "parameters": list(self.parameters),
            "message": f"{self.message} {self.evidence}".strip(),
            "fix": f"{self.cause.fix} {self.cause.under_run}",
        }
