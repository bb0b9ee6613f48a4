"""Finds buffers without a rule that the ranks have changed differently, so that a broadcast would lose changes."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from instep._engine.buffers.comparison_schedule import ALWAYS_COMPARED
from instep._engine.buffers.writes import BufferVersions, OverwriteDetector
from instep._tensors import checksum
from instep._tensors.kinds import is_lazy
from instep._transport.control import ControlPlane

Buffers = Mapping[str, Tensor]


class BufferMismatchCheck:
    """Checks the buffers of one model.

    A checksum waits for the device, so the ranks compare checksums only after a buffer's first few writes. Apart from
    that, each rank checks whether the broadcast has changed its buffers, and reports that at a later sync.
    """

    def __init__(self, control: ControlPlane) -> None:
        self._control = control
        self._without_rule: list[str] = []
        self._versions = BufferVersions([], {})  # of the buffers whose next write calls for a comparison
        self._write_counts: Counter[str] = Counter()
        self._checksums: dict[str, int] = {}  # as of the last comparison
        self._ever_changed: set[str] = set()  # for the error's text
        self._overwrites = OverwriteDetector()

    def track(self, without_rule: list[str], norm_statistics: list[str], buffers: Buffers) -> None:
        """Set the buffers to check, which are among those that the ranks have just agreed to broadcast.

        The statistics of norm layers may differ by training, since every rank's estimate the same thing.
        """
        self._without_rule = without_rule
        watched = [name for name in (*without_rule, *norm_statistics) if self._write_counts[name] < ALWAYS_COMPARED]
        self._versions = BufferVersions(watched, buffers)

    def start_from(self, buffers: Buffers) -> None:
        """Take the buffers to be equal on all ranks now."""
        self._checksums, self._overwrites = _checksums(self._without_rule, buffers), OverwriteDetector()

    def written(self, buffers: Buffers) -> list[str]:
        """Return the names of the watched buffers that this rank has written since `track`."""
        return self._versions.written(buffers)

    def is_due(self, buffers: Buffers) -> bool:
        """Say whether this rank needs the ranks to compare their buffers."""
        return bool(self._overwrites.overwritten or self.written(buffers))

    def watching_broadcast(self, buffers: Buffers) -> contextlib.AbstractContextManager[None]:
        return self._overwrites.watching({name: buffers[name] for name in self._without_rule})

    def compare(
        self, buffers: Buffers, written: list[str], active: Sequence[int], norms: Mapping[str, nn.Module], title: str
    ) -> str:
        """Compare the active ranks' buffers, and return the text of an error, or "". Collective.

        `norms` has the layer of each running mean and variance, by the buffer's name.
        """
        self._write_counts.update(written)
        before, self._checksums = self._checksums, _checksums(self._without_rule, buffers)
        self._ever_changed.update(name for name, value in self._checksums.items() if before.get(name) != value)
        own_statistics = [name for name in written if name in norms]
        reports = self._control.gather(
            [self._checksums, sorted(self._overwrites.overwritten), sorted(self._ever_changed), own_statistics]
        )
        self._overwrites.overwritten.clear()
        checksums, overwritten, ever_changed, statistics = zip(*(reports[rank] for rank in active), strict=True)
        if (differing := _differing(checksums)) or any(overwritten):
            names = sorted(set().union(differing, *overwritten, *ever_changed))
            return (
                f"the ranks have changed buffers of {title} differently, and no rule says how to combine them. "
                f"Training changes these: {', '.join(names)}.\n"
                "Give each a rule, as in instep.replicate(model, buffers={name: rule}): 'sum', 'mean', 'min', 'max' "
                "or 'rank0'. After you set one on rank 0 alone, call "
                "instep.sync(model) on every rank. Name one that is each rank's own in ignore=[...]."
            )

        set_by_some = sorted(set().union(*statistics) - set(statistics[0]).intersection(*statistics))
        if not set_by_some:
            return ""
        # A layer in training mode never reads its statistics, so the source of the broadcast may set them alone.
        # For the rest only the values can tell, since a part's write has bumped the version but has been undone.
        at_risk = [name for name in set_by_some if name not in statistics[0] or not norms[name].training]
        reports = self._control.gather(_checksums(at_risk, buffers))
        if lost := _differing([reports[rank] for rank in active]):
            return (
                f"some ranks alone have set buffers of {title}: {', '.join(lost)}.\n"
                "Set them on every rank, or on rank 0 and then call instep.sync(model) on all."
            )
        return ""


def _checksums(names: Sequence[str], buffers: Buffers) -> dict[str, int]:
    present = [name for name in names if name in buffers and not is_lazy(buffers[name])]
    return dict(zip(present, checksum.of_groups([[buffers[name]] for name in present], same_nans=True), strict=True))


def _differing(by_rank: Sequence[Mapping[str, int]]) -> list[str]:
    """Return the names whose checksums differ between the ranks that have them."""
    return sorted(name for name in set().union(*by_rank) if len({own[name] for own in by_rank if name in own}) > 1)
