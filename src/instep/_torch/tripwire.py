"""Tells when a gradient is about to be used, by Python code or by autograd, during the rest of a backward."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree


class Tripwire:
    """While it is set, a gradient is of a subclass that hears of each use, and its parameter has a hook."""

    def __init__(self) -> None:
        self._set: dict[int, tuple[Tensor, Any, Callable[..., None], Callable[[], None]]] = {}  # by gradient
        trip = self._trip

        class Travelling(Tensor):
            @classmethod
            def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                for value in _pytree.tree_leaves((args, kwargs)):
                    if type(value) is cls:
                        trip(value)
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **(kwargs or {}))

        self._subclass = Travelling

    def set(self, parameter: Any, on_use: Callable[[], None], on_accumulation: Callable[..., None]) -> None:
        """This skips the handle of `register_hook`, which costs ten times as much."""
        gradient = parameter.grad
        if parameter._backward_hooks is None:
            parameter._backward_hooks = OrderedDict()
        parameter._backward_hooks[on_accumulation] = on_accumulation
        self._set[id(gradient)] = gradient, parameter, on_accumulation, on_use
        gradient.__class__ = self._subclass

    def _trip(self, gradient: Tensor) -> None:
        self._set[id(gradient)][-1]()

    def clear(self) -> None:
        while self._set:
            gradient, parameter, hook, _ = self._set.popitem()[1]
            gradient.__class__ = Tensor
            (parameter._backward_hooks or {}).pop(hook, None)
