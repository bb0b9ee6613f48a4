"""A replica, with what its group keeps for it on this rank."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep._engine.buffers.buffer_sync import BufferSync
from instep._engine.drift.final_report import last_word
from instep._engine.drift.rolling import RollingChecksums
from instep._engine.gradients.dense import DenseReducer
from instep._engine.model.replica import Replica
from instep._engine.save_blocker import SaveBlocker
from instep._protocol.agreed import ParameterSpec
from instep._transport.connect import Transport
from instep._utils.errors import InstepError


class CommHook(NamedTuple):
    """A communication hook, which takes the place of the mean."""

    # Takes a bucket's index, whether it is the last, its parameters, and their gradients end to end.
    start: Callable[[int, bool, list[Tensor], Tensor], torch.futures.Future[Any]]
    has_one_collective: bool


class ManagedModel:
    def __init__(self, replica: Replica, number: int, transport: Transport) -> None:
        self.replica, self.number = replica, number
        self.buffers = BufferSync(replica, transport)
        self.checksums = RollingChecksums()
        self.dense_reducer = DenseReducer(transport.data, (), {}, "")
        self.comm_hook: CommHook | None = None
        self.refusal: SaveBlocker | None = None  # of checkpoints, once the weights are spoiled
        self._data = transport.data
        self._warned_of: set[str] = set()
        self._word_at_death: tuple[int, Any] | None = None  # with the turn of the drift check
        if transport.link is not None and (root := replica.scan.root()) is not None:
            note = weakref.WeakMethod(self._note_death)
            self._root = weakref.ref(root, lambda _: (method := note()) and method())

    def accept(self, specs: tuple[ParameterSpec, ...]) -> bool:
        """Take the specs that the ranks have agreed on, and say whether memory made for the old ones is void."""
        self.replica.accept()
        devices, reduce_dtype = self.replica.scan.devices, self.replica.options.reduce_dtype
        is_void = (specs, devices) != (self.dense_reducer.specs, self.dense_reducer.devices)
        if is_void:
            self.dense_reducer = DenseReducer(self._data, specs, devices, reduce_dtype)
        return is_void

    def _note_death(self) -> None:
        """A script's `main` has usually returned, and freed the model, by the time that the process ends."""
        if self.checksums.turns and not self.replica.scan.is_exiting():
            self._word_at_death = self.checksums.turns, last_word(self.replica, self.checksums)

    def last_word(self) -> Any:
        turns, word = self._word_at_death or (None, None)
        return word if turns == self.checksums.turns else last_word(self.replica, self.checksums)

    def not_yet_warned_of(self, names: Iterable[str]) -> list[str]:
        unheard = [name for name in names if name not in self._warned_of]
        self._warned_of.update(unheard)
        return unheard

    def use_comm_hook(self, reducer: CommHook) -> None:
        self.comm_hook = reducer

    def refuse_checkpoints(self, cause: InstepError, optimizers: Iterable[Optimizer]) -> None:
        weights = self.replica.named_parameters().values()
        self.refusal = SaveBlocker(cause, self.replica.scan.modules(), optimizers, weights)

    def release(self) -> None:
        self.replica.release()
        if self.refusal is not None:
            self.refusal.lift()
        self.refusal = None  # the reducer stays, since the other ranks may have launched its buckets
