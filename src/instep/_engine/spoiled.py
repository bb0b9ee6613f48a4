"""Keeps weights that depend on an aborted collective out of checkpoints."""

from __future__ import annotations

from typing import NoReturn

from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from instep._errors import InstepError


class _Refusal:
    """A hook of `state_dict`. A pickle or a copy of its owner trips over it too."""

    def __init__(self, cause: InstepError) -> None:
        self._cause = cause

    def __call__(self, *_: object) -> NoReturn:
        raise type(self._cause)(
            "these weights cannot be saved: they were updated from a collective that never ended. "
            f"Use the last checkpoint.\n{self._cause}"
        )

    def __reduce__(self) -> NoReturn:
        self()


def refuse_checkpoints(owner: nn.Module | Optimizer, cause: InstepError) -> RemovableHandle:
    # Through the base class, since a scripted module forbids its own method.
    base = Optimizer if isinstance(owner, Optimizer) else nn.Module
    return base.register_state_dict_pre_hook(owner, _Refusal(cause))  # type: ignore[arg-type]
