"""Finds buffers without a rule that the ranks have changed differently, so that one rank's would overwrite the rest."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from instep._engine.buffers.overwrites import Overwrites
from instep._engine.diagnostics.schedule import ALWAYS_COMPARED
from instep._engine.model.gradient_state import TensorVersions
from instep._tensors import checksum
from instep._tensors.kinds import is_lazy
from instep._transport.control import Control

Named = Mapping[str, Tensor]


class Differences:
    """A checksum waits for the device, so the ranks compare only at a buffer's first writes.

    Otherwise each rank sees whether the copy has changed its buffers, and says so at a later exchange.
    """

    def __init__(self, control: Control) -> None:
        self._control = control
        self._unruled: list[str] = []
        self._statistics: list[str] = []  # of norm layers, where each rank's estimate the same thing
        self._watched: list[str] = []
        self._writes: Counter[str] = Counter()
        self._stamps = TensorVersions.of([])
        self._sums: dict[str, int] = {}  # when they were last known to be equal
        self._changed: set[str] = set()  # since they were first
        self._copies, self._overwritten = Overwrites(), set[str]()

    def follow(self, unruled: Sequence[str], statistics: Sequence[str], buffers: Named) -> None:
        """Take the names of those that will be overwritten, on which the ranks have just agreed."""
        self._unruled, self._statistics = list(unruled), list(statistics)
        self._watched = [name for name in (*unruled, *statistics) if self._writes[name] < ALWAYS_COMPARED]
        self._stamps = TensorVersions.of([buffers[name] for name in self._watched])

    def start_from(self, buffers: Named) -> None:
        self._sums, self._overwritten, self._copies = _sums_of(self._unruled, buffers), set(), Overwrites()

    def written(self, buffers: Named) -> list[str]:
        """List the watched ones that this rank has written. Batch norm's own updates leave no stamp."""
        if not self._watched or (now := TensorVersions.of(list(map(buffers.get, self._watched)))).matches(self._stamps):
            return []
        pairs = zip(self._watched, zip(*now, strict=True), zip(*self._stamps, strict=True), strict=True)
        return [name for name, new, old in pairs if (new[0] is not old[0] or new[1] != old[1]) and name in buffers]

    def has_news(self, buffers: Named) -> bool:
        return bool(self._overwritten or self.written(buffers))

    @contextlib.contextmanager
    def around_copy(self, buffers: Named) -> Iterator[None]:
        own = {name: buffers[name] for name in self._unruled}
        found = self._copies.before_copy(own)
        yield
        self._overwritten.update(self._copies.changed_since(found, own))

    def compare(
        self, buffers: Named, written: list[str], active: Sequence[int], norms: Mapping[str, nn.Module], title: str
    ) -> str:
        """Word the error, if any differ."""
        self._writes.update(written)
        before, self._sums = self._sums, _sums_of(self._unruled, buffers)
        self._changed.update(name for name, value in self._sums.items() if before.get(name) != value)
        own = [self._sums, sorted(self._overwritten), sorted(self._changed), [n for n in written if n in norms]]
        reports, self._overwritten = self._control.gather(own), set()
        sums, overwritten, changed, statistics = zip(*(reports[rank] for rank in active), strict=True)
        if _apart(sums) or any(overwritten):
            names = sorted(set().union(_apart(sums), *overwritten, *changed))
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
        # Training never reads them, so rank 0 alone may set them. And a part's writes have been undone.
        at_risk = [name for name in set_by_some if name not in statistics[0] or not norms[name].training]
        reports = self._control.gather(_sums_of(at_risk, buffers))
        if lost := _apart([reports[rank] for rank in active]):
            return (
                f"some ranks alone have set buffers of {title}: {', '.join(lost)}.\n"
                "Set them on every rank, or on rank 0 and then call instep.sync(model) on all."
            )
        return ""


def _sums_of(names: Sequence[str], buffers: Named) -> dict[str, int]:
    present = [name for name in names if name in buffers and not is_lazy(buffers[name])]
    return dict(zip(present, checksum.of_groups([[buffers[name]] for name in present], same_nans=True), strict=True))


def _apart(sums: Sequence[Mapping[str, int]]) -> list[str]:
    return sorted(name for name in set().union(*sums) if len({own[name] for own in sums if name in own}) > 1)
