"""A part's weight, which notices when it is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from instep._torch.autograd import graph_nodes, untraced


class Weighing:
    """What one part has done to give its loss the right share of the batch."""

    def __init__(self, leaves_ranks_out: bool) -> None:
        self.is_done = False
        self._leaves_ranks_out = leaves_ranks_out
        self._unweighted_means: set[object] = set()  # nodes of autograd

    def note_mean(self, mean: Tensor) -> None:
        """Note a result of `global_mean`, which needs no weight."""
        self.is_done = True
        if self._leaves_ranks_out and mean.grad_fn is not None:
            self._unweighted_means.add(mean.grad_fn)

    def lacks_weight(self, node: object) -> bool:
        """Say whether this mean stands in the loss as it is, while some ranks have no loss at all."""
        return node in self._unweighted_means

    @untraced
    def note_use(self, operands: tuple[Any, ...]) -> None:
        self.is_done = True
        if self._unweighted_means:
            graphs = [each for each in operands if isinstance(each, Tensor)]
            self._unweighted_means -= set(graph_nodes(graphs)) if graphs else set(self._unweighted_means)


def _noting(name: str) -> Callable[..., Any]:
    def method(weight: Weight, *others: Any) -> Any:
        weight.weighing.note_use(others)
        return getattr(float, name)(weight, *others)

    return untraced(method)


class Weight(float):
    """Arithmetic with it gives plain floats and tensors."""

    __slots__ = ("weighing",)
    __array_priority__ = 1000  # so that numpy's numbers leave the product to this class
    weighing: Weighing

    def __new__(cls, value: float, weighing: Weighing) -> Weight:
        weight = super().__new__(cls, value)
        weight.weighing = weighing
        return weight

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (self.real,)

    __mul__, __rmul__, __neg__ = _noting("__mul__"), _noting("__rmul__"), _noting("__neg__")
    __truediv__, __rtruediv__ = _noting("__truediv__"), _noting("__rtruediv__")
    __float__, __pow__ = _noting("__float__"), _noting("__pow__")

    @classmethod
    @untraced
    def __torch_function__(cls, function: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        def plain(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(plain, value))
            if isinstance(value, Weight):
                value.weighing.note_use(args)
                return value.real
            return value

        return function(*map(plain, args), **{name: plain(value) for name, value in (kwargs or {}).items()})
