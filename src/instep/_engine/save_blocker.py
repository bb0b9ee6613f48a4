"""Keeps weights that depend on an aborted collective out of checkpoints."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import NoReturn

from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from instep._torch.tensors import plain_parts
from instep._utils.errors import InstepError


class SaveBlocker:
    """A hook of `state_dict`, until it is lifted. A pickle or a copy of an owner trips over it too."""

    def __init__(
        self,
        cause: InstepError,
        modules: Iterable[nn.Module],
        optimizers: Iterable[Optimizer],
        weights: Iterable[Tensor],
    ) -> None:
        self._cause = cause
        solid = (weight for weight in weights if not nn.parameter.is_lazy(weight))
        self._addresses = {part.untyped_storage().data_ptr() for weight in solid for part in plain_parts(weight)}
        # Through the base class, since a scripted module forbids its own method.
        self._hooks = [nn.Module.register_state_dict_pre_hook(module, self) for module in modules]
        self._hooks += [optimizer.register_state_dict_pre_hook(self) for optimizer in optimizers]

    def __call__(self, *_: object) -> NoReturn:
        error = copy.copy(self._cause)
        error.args = (
            "these weights cannot be saved: they were updated from a collective that never ended. "
            f"Use the last checkpoint.\n{self._cause}",
        )
        raise error

    def __reduce__(self) -> NoReturn:
        self()

    def check(self, storage: UntypedStorage) -> None:
        """Refuse to save this storage if it is spoiled. It may belong to a `state_dict` that was taken before."""
        if storage.data_ptr() in self._addresses:
            self()

    def lift(self) -> None:
        for hook in self._hooks:
            hook.remove()
