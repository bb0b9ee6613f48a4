"""A part's weight, which notices when it is used."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from instep._torch.autograd import Roots, graph_nodes, untraced

_SUMS = ("AddBackward", "SubBackward", "StackBackward", "CatBackward")


class Weighing:
    """What one part has done to give its loss the right share of the batch.

    A result of `global_mean` needs no weight, unless some ranks have no loss at all. It then makes up for them itself.
    """

    def __init__(self, leaves_ranks_out: bool) -> None:
        self.is_done = False
        self._leaves_ranks_out = leaves_ranks_out
        self._means: set[Any] = set()  # nodes of autograd, like the next two
        self._products: set[Any] = set()  # with the weight
        self._unweighted_means: set[Any] = set()
        self._has_left_no_node = False  # at some use

    def note_mean(self, mean: Tensor) -> None:
        self.is_done = True
        if self._leaves_ranks_out and mean.grad_fn is not None:
            self._means.add(mean.grad_fn)

    @untraced
    def note_use(self, result: object) -> None:
        self.is_done = True
        if self._leaves_ranks_out and result is not NotImplemented:
            node = getattr(result, "grad_fn", None)
            self._products.update([node] * (node is not None))
            self._has_left_no_node |= node is None

    def find_unweighted_means(self, roots: Roots) -> bool:
        """Say whether the graph tells them from the others."""
        if not self._means:
            return True
        plain, weighted = _by_weighting(roots, self._products)
        self._unweighted_means = self._means & plain
        return not (self._unweighted_means and (self._has_left_no_node or self._unweighted_means & weighted))

    def lacks_weight(self, mean: object) -> bool:
        return mean in self._unweighted_means


def _by_weighting(roots: Roots, products: set[Any]) -> tuple[set[Any], set[Any]]:
    """Give the nodes that get a gradient without the weight in it, and those that get one with it."""
    inputs = {node: [each for each, _ in node.next_functions if each is not None] for node in graph_nodes(roots)}
    users: dict[Any, list[Any]] = {node: [] for node in inputs}
    for node, each in ((node, each) for node, own in inputs.items() for each in own):
        users[each].append(node)
    holders = _reached(products & inputs.keys(), users.__getitem__)  # whose values have the weight in them

    def weighs(node: Any, each: Any) -> bool:
        has_a_weighted_factor = any(other in holders for other in inputs[node] if other is not each)
        return node in products or (has_a_weighted_factor and not node.name().startswith(_SUMS))

    tops = [node for node, own in users.items() if not own]
    plain = _reached(tops, lambda node: [each for each in inputs[node] if not weighs(node, each)])
    return plain, _reached([each for node in plain for each in inputs[node] if weighs(node, each)], inputs.__getitem__)


def _reached(starts: Iterable[Any], following: Callable[[Any], list[Any]]) -> set[Any]:
    reached, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in reached:
            reached.add(node)
            pending += following(node)
    return reached


def _noting(name: str) -> Callable[..., Any]:
    def method(weight: Weight, *others: Any) -> Any:
        weight.weighing.note_use(result := getattr(float, name)(weight, *others))
        return result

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
        used: list[Weight] = []

        def plain(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(plain, value))
            if isinstance(value, Weight):
                used.append(value)
                return value.real
            return value

        result = function(*map(plain, args), **{name: plain(value) for name, value in (kwargs or {}).items()})
        for weight in used:
            weight.weighing.note_use(result)
        return result
