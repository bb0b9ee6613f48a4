"""Collects what a function returns for this rank's parts, and joins it with the other ranks'."""

from __future__ import annotations

from typing import Any, Protocol

from torch import Tensor

from instep._job.data import joining, shared_graphs
from instep._runtime import Ended, Offer, Visit, gather_outlined
from instep._tensors import outlines


class Collector(Protocol):
    """What `backward` and `map` each do with the results of the parts."""

    name: str
    result: Any

    def begin(self, label: str) -> None:
        """Start afresh. The label names this loop, in the same words on all ranks."""

    def add(self, result: Any, weight: float, share: float, visit: Visit) -> None: ...

    def offer(self) -> Offer: ...

    def join(self, ended: Ended) -> None: ...


class Results:
    def __init__(self, sender: str, label: str) -> None:
        self._sender, self._label = sender, label
        self._forms: list[Any] = []  # one for each part that was not left out
        self._tensors: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._forms)

    def add(self, result: Any) -> None:
        tensors, known = self._tensors[:], len(self._tensors)
        self._forms.append(outlines.outline(result, tensors, self._sender))
        self._tensors += map(Tensor.clone, tensors[known:])  # the next part may write to the same memory

    def joined(self, ended: Ended) -> Any:
        group, graphs = ended.group, shared_graphs.describe(self._tensors)
        with group.operation():
            everyones = gather_outlined(ended.meeting.transport, [self._forms, graphs], self._tensors, group.device_of)
        parts, origins = [], {}
        for rank, ((forms, their_graphs), tensors) in enumerate(everyones):
            parts += [outlines.filled(form, tensors) for form in forms]
            for index, (tensor, needs) in enumerate(zip(tensors, their_graphs, strict=True)):
                own = self._tensors[index] if rank == group.control.rank else None
                origins[id(tensor)] = shared_graphs.Origin(rank, own, needs)
        return joining.joined(parts, shared_graphs.Joiner(group, self._label, origins), self._sender)


class Map:
    name = "batch.map"
    result: Any = None

    def begin(self, label: str) -> None:
        self._results = Results(self.name, label)

    def add(self, result: Any, weight: float, share: float, visit: Visit) -> None:
        if result is not None:
            self._results.add(result)

    def offer(self) -> Offer:
        return Offer(has_more=bool(self._results))

    def join(self, ended: Ended) -> None:
        self.result = self._results.joined(ended) if ended.has_more else None
