"""Keeps weights that depend on an aborted collective out of checkpoints."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import NoReturn

from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from instep._torch.tensors import dense_components
from instep._utils.errors import InstepError


class SaveBlocker:
    """A pre-hook of `state_dict` that raises, on some modules and optimizers.

    It also raises when it is pickled or copied, and so does a module that holds it.
    """

    def __init__(
        self,
        cause: InstepError,
        modules: Iterable[nn.Module],
        optimizers: Iterable[Optimizer],
        weights: Iterable[Tensor],
    ) -> None:
        self._cause = cause
        materialized = (weight for weight in weights if not nn.parameter.is_lazy(weight))
        self._addresses = {
            each.untyped_storage().data_ptr() for weight in materialized for each in dense_components(weight)
        }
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
        """Raise if this storage holds one of the weights. That catches a `state_dict` which was taken earlier."""
        if storage.data_ptr() in self._addresses:
            self()

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()
