"""A replica, together with the objects that sync it: its reducers, its buffer sync and its drift checksums."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep._engine.buffers.buffer_sync import BufferSync
from instep._engine.drift.rolling import FinalReport, RollingChecksums
from instep._engine.gradients.dense import DenseReducer
from instep._engine.gradients.tables import TableReducer
from instep._engine.model.replica import Replica
from instep._engine.save_blocker import SaveBlocker
from instep._protocol.agreed import ParameterSpec
from instep._transport.connect import Transport
from instep._utils.errors import InstepError


class CommHook(NamedTuple):
    """A communication hook of DDP's, which reduces a bucket of gradients in place of instep's own all-reduce."""

    # Takes a bucket's index, whether it is the last, its parameters, and their gradients as one flat tensor.
    start: Callable[[int, bool, list[Tensor], Tensor], torch.futures.Future[Any]]
    has_one_collective: bool  # so the next bucket may start before this one has finished


class ManagedModel:
    """One model of a `ReplicaGroup`. `number` counts the calls of `replicate` on that group."""

    def __init__(self, replica: Replica, number: int, transport: Transport) -> None:
        self.replica, self.number = replica, number
        self.buffers = BufferSync(replica, transport)
        self.checksums = RollingChecksums()
        self.dense_reducer = DenseReducer(transport.data, (), {}, "")
        self.table_reducer = TableReducer(transport, self.dense_reducer)
        self.comm_hook: CommHook | None = None
        self.save_blocker: SaveBlocker | None = None  # once the weights depend on an aborted collective
        self._transport = transport
        self._warned_of: set[str] = set()
        self._early_report: tuple[int, FinalReport | None] | None = None  # after so many drift checks
        if transport.link is not None and (root := replica.scan.root()) is not None:
            weak_callback = weakref.WeakMethod(self._on_module_collected)

            def on_collected(_: object) -> None:
                if callback := weak_callback():
                    callback()

            self._root = weakref.ref(root, on_collected)

    def set_agreed_specs(self, specs: tuple[ParameterSpec, ...]) -> bool:
        """Take the specs that the ranks have agreed on. Say whether buckets that were prepared before are now stale."""
        self.replica.mark_agreed()
        devices, reduce_dtype = self.replica.scan.devices, self.replica.options.reduce_dtype
        has_changed = (specs, devices) != (self.dense_reducer.specs, self.dense_reducer.devices)
        if has_changed:
            self.dense_reducer = DenseReducer(self._transport.data, specs, devices, reduce_dtype)
            self.table_reducer = TableReducer(self._transport, self.dense_reducer)
        return has_changed

    def final_report(self) -> FinalReport | None:
        """Return this rank's report for the drift check at the end of the program."""
        if self._early_report is not None:
            checks, report = self._early_report
            if checks == self.checksums.checks:  # otherwise some of the parameters have trained on since
                return report
        return self.checksums.final_report(self.replica)

    def _on_module_collected(self) -> None:
        """Make the final report now. A script's `main` usually frees the model before the process ends."""
        if self.checksums.checks and not self.replica.scan.is_exiting():
            self._early_report = self.checksums.checks, self.checksums.final_report(self.replica)

    def not_yet_warned_of(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that no earlier call was given."""
        new = [name for name in names if name not in self._warned_of]
        self._warned_of.update(new)
        return new

    def set_comm_hook(self, hook: CommHook) -> None:
        self.comm_hook = hook

    def block_saving(self, cause: InstepError, optimizers: Iterable[Optimizer]) -> None:
        """Make every attempt to save this model or these optimizers raise, until the model is released."""
        weights = self.replica.named_parameters().values()
        self.save_blocker = SaveBlocker(cause, self.replica.scan.modules(), optimizers, weights)

    def release(self) -> None:
        """Stop syncing the model on this rank. The reducer stays, since other ranks may have launched its buckets."""
        self.replica.release()
        if self.save_blocker is not None:
            self.save_blocker.remove_hooks()
        self.save_blocker = None
