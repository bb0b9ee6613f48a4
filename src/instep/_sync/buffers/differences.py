"""Notices buffers that the ranks have changed differently, and that one rank's values are about to overwrite."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from torch import Tensor

from instep._base.errors import name_some
from instep._model.ledger import Stamps
from instep._model.replica import Replica
from instep._sync.rounds.remarks import ALWAYS_COMPARED, is_worth_comparing
from instep._tensors import checksum
from instep._tensors.kinds import is_lazy
from instep._transport.control import Control

_STATISTICS = ("running_mean", "running_var")  # of a norm layer, where each rank's estimate the same thing


class Differences:
    """A checksum waits for the device. So it is taken at a buffer's first writes, and otherwise ever more seldom."""

    def __init__(self, replica: Replica, control: Control) -> None:
        self._replica, self._control = replica, control
        self.found: set[str] = set()  # those that have ever differed, which is the same on all ranks
        self._compared: list[str] = []
        self._watched: list[str] = []
        self._writes: Counter[str] = Counter()
        self._stamps, self._turns = Stamps.of([]), 0

    def follow(self, names: Sequence[str], buffers: Mapping[str, Tensor]) -> None:
        """Take the names of those that will be overwritten, on which the ranks have just agreed."""
        replica = self._replica
        names = [n for n in names if not n.endswith("num_batches_tracked") and not replica.keeps_rank_0s(n)]
        self._compared = [name for name in names if not name.endswith(_STATISTICS)]
        self._watched = [name for name in names if self._writes[name] < ALWAYS_COMPARED]
        self._stamps = Stamps.of([buffers[name] for name in self._watched])

    def written(self, buffers: Mapping[str, Tensor]) -> list[str]:
        """List the watched ones that this rank has written. Batch norm's own updates leave no stamp."""
        if not self._watched or (now := Stamps.of(list(map(buffers.get, self._watched)))) == self._stamps:
            return []
        pairs = zip(self._watched, zip(*now, strict=True), zip(*self._stamps, strict=True), strict=True)
        return [name for name, new, old in pairs if new != old and name in buffers]

    def is_due(self) -> bool:
        return bool(self._compared) and is_worth_comparing(self._turns)

    def note_exchange(self) -> None:
        self._turns += 1

    def compare(self, buffers: Mapping[str, Tensor], written: list[str], active: Sequence[int]) -> list[str]:
        """List those that differ now. Statistics count only if some ranks have set them, and others not."""
        self._writes.update(written)
        present = [name for name in self._compared if name in buffers and not is_lazy(buffers[name])]
        sums = checksum.of_groups([[buffers[name]] for name in present], same_nans=True) if present else []
        own = dict(zip(present, sums, strict=True)) | {name: 0 for name in written if name.endswith(_STATISTICS)}
        reports = self._control.gather(own)
        names = sorted({name for report in reports for name in report})
        apart = [name for name in names if len({reports[rank].get(name) for rank in active}) > 1]
        if statistics := [name for name in apart if name.endswith(_STATISTICS) and name in buffers]:
            # A part's writes have been undone, and a rank that had no part has made none.
            sums = checksum.of_groups([[buffers[name]] for name in statistics], same_nans=True)
            reports = self._control.gather(dict(zip(statistics, sums, strict=True)))
            apart = [n for n in apart if n not in statistics or len({reports[rank].get(n) for rank in active}) > 1]
        self.found.update(name for name in apart if not name.endswith(_STATISTICS))
        return apart

    def warning_for(self, names: list[str]) -> str | None:
        """Word the warning that these are overwritten, if there are any."""
        if not names:
            return None
        return (
            f"the ranks have changed buffers of {self._replica.title} differently, and rank 0's overwrite the others': "
            f"{name_some(names)}. To combine them, give each a rule, as in instep.replicate(model, "
            f"buffers={{{names[0]!r}: 'sum'}}). The rule 'rank0' keeps rank 0's on purpose. "
            "If you have set them on one rank, call instep.sync(model) on every rank after that."
        )
