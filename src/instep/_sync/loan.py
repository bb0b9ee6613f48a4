"""One bucket that is averaged in the gradients' own memory, so that an accelerator holds each of them once.

A rank lends the gradients that its backward has written, and zeros for the rest. It gets back the
mean of what was lent, and its own values are gone. That loses nothing while the sum over the ranks
stays the same: whatever is added afterwards, a second mean is then the right one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep._model.ledger import Reading, Stamps
from instep._protocol.masks import NOTHING, ModelMask
from instep._sync.reductions import Reductions
from instep._tensors import packing
from instep._transport.c10d.link import Link


class Changes(NamedTuple):
    """What has happened to lent gradients since."""

    rewritten: ModelMask
    edited: ModelMask  # by other means than autograd's sum, and so perhaps not by adding
    raced: ModelMask  # edited through an alias, which did not wait for the mean


class Loan:
    def __init__(
        self, link: Link, reductions: Reductions, mask: ModelMask, lent: ModelMask, moved: ModelMask, now: Reading
    ) -> None:
        """`now` has the parameters in `mask`. The `moved` gradients go to live in the bucket; other lent ones stay."""
        self.mask, self.lent = mask, lent
        self.parameters = dict(zip(mask.positions(), now.parameters, strict=True))
        self._reductions, self._touched = reductions, NOTHING
        self._accumulations: Counter[int] = Counter()  # by position, since it was lent
        self._shapes, dtype, self._device = reductions.layout(mask)
        given: list[Any] = [g if p in lent else None for p, g in zip(self.parameters, now.gradients, strict=True)]
        self._given, self._took = given, Stamps.of([gradient for gradient in given if gradient is not None])
        views, self._staying = reductions.oriented(given, mask), list[Tensor | None]()
        if (flat := packing.in_one_piece(views) if lent == mask and not moved else None) is None:
            flat = packing.end_to_end(views, self._shapes, dtype, self._device)
            for position, gradient, place in zip(self.parameters, given, self._places(flat), strict=True):
                if position in moved:
                    is_plain = gradient.is_contiguous() and place.shape == gradient.shape
                    gradient.data = place if is_plain else place.as_strided(gradient.shape, gradient.stride())
            if lent - moved:
                pairs = zip(self.parameters, views, strict=True)
                self._staying = [view.data if position in lent - moved else None for position, view in pairs]
        self._memory = flat
        self._release = packing.lease(flat)
        self._wait: Callable[[], None] = link.start_sum(packing.as_real(flat).mul_(link.share))
        self._arrived: torch.Event | None = None
        self._mean: Tensor | None = None  # a copy, once the gradients may be written again

    def _places(self, flat: Tensor) -> list[Tensor]:
        return packing.views(flat, self._shapes)

    def _arrive(self) -> None:
        """Have the current stream wait until each lent gradient holds the mean."""
        if self._arrived is not None:
            torch.accelerator.current_stream(self._device).wait_event(self._arrived)
            return
        self._wait()
        if self._staying:
            packing.copy_present(self._staying, self._places(self._memory))

    def _recall(self) -> Tensor:
        with torch.no_grad():
            self._arrive()
            if self._mean is None:
                self._mean = self._memory.clone()
                self._arrived = torch.accelerator.current_stream(self._device).record_event()
        return self._mean

    def note_use(self, position: int) -> None:
        self._touched |= ModelMask.at([position])
        self._recall()

    def note_accumulation(self, position: int, _: Tensor) -> None:
        self._accumulations[position] += 1
        self._recall()

    def changes(self, now: Reading) -> Changes:
        """A use counts as a write, since one through `.data` cannot be seen."""
        stamps = Stamps.of(self.lent.select(now.gradients))
        if not (changed := self._took.changed_in(stamps, self.lent)):
            return Changes(self._touched, NOTHING, NOTHING)
        replaced = self._took.replaced_in(stamps, self.lent)
        edited = self.lent.where(
            position in changed and not self._is_autograds_work(position, now, position in replaced, before, after)
            for position, before, after in zip(self.lent.positions(), self._took.versions, stamps.versions, strict=True)
        )
        return Changes(changed | self._touched, edited, raced=edited - replaced - self._touched)

    def _is_autograds_work(self, position: int, now: Reading, is_replaced: bool, before: Any, after: Any) -> bool:
        """Each of its sums counts one version up, or under `create_graph` makes a new tensor with a history."""
        gradient, sums = now.gradients[position], self._accumulations[position]
        if is_replaced:
            return sums > 0 and gradient is not None and gradient.requires_grad
        return bool(after - before <= sums)

    def give_back(self, shares: Mapping[int, float]) -> None:
        """For gradients that only a share of the ranks lent: those ranks take all of the sum between them."""
        means = dict(zip(self.parameters, self._places(self._recall()), strict=True))
        for position, share in shares.items():
            parameter = self.parameters[position]
            if parameter is not None and parameter.grad is not None:
                (view,) = self._reductions.oriented([parameter.grad], ModelMask.at([position]))
                view.add_(means[position], alpha=1 / share - 1)

    def finish(self, targets: Sequence[Tensor | None]) -> None:
        """Any target that is not the very gradient that was lent gets the mean too."""
        self._arrive()
        others = [None if target is given else target for target, given in zip(targets, self._given, strict=True)]
        if ModelMask.present(others):
            packing.copy_present(self._reductions.oriented(others, self.mask), self._places(self._memory))
        self._release()
