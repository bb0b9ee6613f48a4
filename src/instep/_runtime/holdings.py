"""Finds the groups and replicas that the parameters of an optimizer, or of a call to clip, belong to."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter

from torch import Tensor

from instep._model.replica import Replica
from instep._protocol.masks import ModelMask
from instep._runtime.process import Runtime
from instep._sync.group import Group

_is_outdated = attrgetter("scan.outdated")


class Holdings:
    def __init__(self, runtime: Runtime, parameters: Sequence[Tensor]) -> None:
        self.ids = frozenset(map(id, parameters))
        self._find_foreign(runtime)
        if runtime.lock.acquire(blocking=False):
            try:
                scans = bool(self.foreign) or any(map(_is_outdated, runtime.replicas()))
                runtime.refresh(scans)
            finally:
                runtime.lock.release()
            if scans:
                self._find_foreign(runtime)
        self.local: dict[Replica, ModelMask] = {}  # what steps under no_sync
        for replica in runtime.replicas():
            if runtime.step_is_local(replica) and (held := replica.holding(self.ids)):
                self.local[replica] = held
        for replica in self.local:
            self.ids -= replica.scan.ids
        self.followed = self.ids - self.foreign if self.foreign else self.ids
        self.shared: dict[Group, dict[Replica, ModelMask]] = {}
        for group in runtime.groups:
            if not group.closed:
                for replica in group.replicas:
                    if held := replica.holding(self.ids) & replica.owned:
                        self.shared.setdefault(group, {})[replica] = held

    def _find_foreign(self, runtime: Runtime) -> None:
        """Find the parameters that are in no replicated model."""
        self.foreign = self.ids
        for replica in runtime.replicas():
            if replica.scan.ids == self.ids:
                # This is the usual case. With the model's own set, every later question is answered by identity.
                self.ids, self.foreign = replica.scan.ids, frozenset()
                return
            self.foreign -= replica.scan.ids
