"""Undoes what running a batch's parts has changed, so that they can be run again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from instep._engine.model.replica import Replica
from instep._tensors import packing
from instep._tensors.kinds import is_lazy, is_plain_dense
from instep._torch.autograd import PlainTensorMode, graph_leaves
from instep._torch.tensors import module_dicts, versions

Undo = Callable[[], None]
_recording: list[Rollback] = []  # the innermost last


class Rollback:
    """Keeps the gradients and buffers of these replicas as they are now. After `zero_grad()` there are no gradients."""

    def __init__(self, replicas: Iterable[Replica] = ()) -> None:
        self._saved: dict[int, object] = {}  # by id. Holding each keeps its id its own
        self._undos: list[Undo] = []
        for replica in replicas:
            replica.read_gradients()  # so that its gradient state has seen the script's own edits
            tables = (module_dicts(module)[0] for module in replica.scan.modules())
            self._save_gradients(each for table in tables for each in table.values() if each is not None)
            self._save_gradients(replica.named_parameters().values())  # which may have outlived their modules
            self._undos.append(_buffer_restorer(replica))

    def _save_gradients(self, parameters: Iterable[Tensor]) -> None:
        if new := {id(each): each for each in parameters if id(each) not in self._saved}:
            self._saved |= new
            self._undos.append(_gradient_restorer(list(new.values())))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Also keep whatever is passed to `save_before_change` and `save_gradients_of`, in this context."""
        _recording.append(self)
        try:
            yield
        finally:
            _recording.pop()

    def restore(self) -> None:
        """Put everything back. This may be called several times."""
        with PlainTensorMode():
            for undo in self._undos:
                undo()


def save_before_change(thing: object, make_undo: Callable[[], Undo]) -> None:
    """Let any `Rollback` that is recording undo the coming changes to an object."""
    for rollback in _recording:
        if id(thing) not in rollback._saved:
            rollback._saved[id(thing)] = thing
            rollback._undos.append(make_undo())


def save_gradients_of(loss: Tensor) -> None:
    """Let a `Rollback` that is recording undo this loss's backward pass, also for tensors in no replicated model."""
    if _recording:
        _recording[-1]._save_gradients(leaf for leaf in graph_leaves([loss]) if leaf is not None)


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        try:
            if not all(map(is_plain_dense, tensors)):
                return [tensor.clone() for tensor in tensors]
            copies = list(map(torch.empty_like, tensors))
        except torch.OutOfMemoryError:  # more parts would not make room for these
            return [tensor.cpu() for tensor in tensors]
        packing.copy_present(copies, tensors)
        return copies


def _gradient_restorer(parameters: Sequence[Tensor]) -> Undo:
    found = {id(each): gradient for each in parameters if (gradient := each.grad) is not None}
    gradients = list(found.values())
    versions_before, copies = versions(gradients), _copies(gradients)

    def restore() -> None:
        states = zip(gradients, versions_before, versions(gradients), copies, strict=True)
        # A gradient that was written gets new memory, since an aborted collective may still hold the old.
        kept = (old if then == now else copy.to(old.device, copy=True) for old, then, now, copy in states)
        by_id = dict(zip(found, kept, strict=True))
        for parameter in parameters:
            parameter.grad = by_id.get(id(parameter))

    return restore


def _buffer_restorer(replica: Replica) -> Undo:
    def buffers() -> dict[str, Tensor]:
        root = replica.scan.root()
        with_ignored = {} if root is None else dict(root.named_buffers())
        return with_ignored | replica.scan.buffers(with_non_persistent=True)

    found = {name: buffer for name, buffer in buffers().items() if not is_lazy(buffer)}
    copies = dict(zip(found, _copies(list(found.values())), strict=True))

    def restore() -> None:
        for name, buffer in buffers().items():
            if (copy := copies.get(name)) is not None and buffer.shape == copy.shape:
                buffer.data.copy_(copy)
            elif copy is not None:
                buffer.data = copy.to(buffer.device, copy=True)

    return restore
