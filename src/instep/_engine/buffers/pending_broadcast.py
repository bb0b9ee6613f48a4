"""Lets the drop-in evaluate with rank 0's buffers, as stock DDP does, though a rank may be evaluating alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from instep._engine.model.gradient_state import TensorVersions
from instep._protocol.masks import ModelMask
from instep._tensors.packing import Pack
from instep._transport.data import Data


class PendingBroadcast:
    """The source's small buffers at the end of a backward pass. Making it is collective, and taking it is local."""

    def __init__(
        self, packs: Sequence[tuple[list[str], Pack]], buffers: Mapping[str, Tensor], data: Data, source: int
    ) -> None:
        for names, pack in packs:
            pack.load([buffers[name] for name in names])
        self._packs, self._own = packs, [pack.flat.clone() for _, pack in packs]
        self._names, self._stamps = list(buffers), TensorVersions.of(list(buffers.values()))
        if packs:
            data.broadcast([pack.flat for _, pack in packs], source)

    def set_since(self, buffers: Mapping[str, Tensor]) -> list[str]:
        now = TensorVersions.of(list(map(buffers.get, self._names)))
        return self._stamps.changed_in(now, ModelMask.full(len(self._names))).select(self._names)

    def take(self, buffers: Mapping[str, Tensor]) -> None:
        """What the script has changed since then stays, also through `.data` or a collective of its own."""
        is_set = set(self.set_since(buffers))
        for (names, pack), flat in zip(self._packs, self._own, strict=True):
            for name, theirs, own in zip(names, pack.places, pack.places_in(flat), strict=True):
                if name not in is_set:
                    buffer = buffers[name].data
                    buffer.copy_(torch.where((buffer == own).all(), theirs, buffer))
