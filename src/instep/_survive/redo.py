"""What a loop over a batch's parts may change, kept so that the loop can be done again."""

from __future__ import annotations

import torch
from torch import Tensor

from instep._engine.model.replica import Replica
from instep._tensors import packing
from instep._tensors.kinds import is_lazy, is_plain_dense
from instep._torch.tensors import versions


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        if not all(map(is_plain_dense, tensors)):
            return [tensor.clone() for tensor in tensors]
        copies = list(map(torch.empty_like, tensors))
        packing.copy_present(copies, tensors)
        return copies


class Before:
    """A model's gradients and buffers at the start of a loop. After `zero_grad()` there is no gradient to copy."""

    def __init__(self, replica: Replica) -> None:
        self._replica, now = replica, replica.read_gradients()
        self._owners = now.present.select(now.parameters)
        self._gradients = now.select(now.present)
        self._versions, self._gradient_copies = versions(self._gradients), _copies(self._gradients)
        buffers = {
            name: each for name, each in replica.scan.buffers(with_non_persistent=True).items() if not is_lazy(each)
        }
        self._buffers = dict(zip(buffers, _copies(list(buffers.values())), strict=True))

    def put_back(self) -> None:
        pairs = zip(self._gradients, self._versions, versions(self._gradients), self._gradient_copies, strict=True)
        # A gradient that was written gets new memory, since an aborted collective may still hold the old.
        kept = [gradient if then == now else copy.clone() for gradient, then, now, copy in pairs]
        gradients = dict(zip(map(id, self._owners), kept, strict=True))
        for parameter in self._replica.named_parameters().values():
            parameter.grad = gradients.get(id(parameter))
        for name, buffer in self._replica.scan.buffers(with_non_persistent=True).items():
            if (copy := self._buffers.get(name)) is not None and buffer.shape == copy.shape:
                buffer.data.copy_(copy)
            elif copy is not None:
                buffer.data = copy.clone()
