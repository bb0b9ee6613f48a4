"""Finds the groups and replicas that own the parameters of an optimizer, or of a call to clip."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter

from torch import Tensor

from instep._engine.group import ReplicaGroup
from instep._engine.model.replica import Replica
from instep._engine.runtime import runtime
from instep._protocol.masks import ModelMask

_is_outdated = attrgetter("scan.outdated")


class ParameterOwners:
    """Sorts some parameters into three kinds.

    Attributes:
        synced: Those whose gradients are averaged, by group and replica.
        local: Those of replicas that are under `no_sync`.
        unreplicated_ids: Those that are in no replicated model.
        replicated_ids: The ids of the first kind.
        ids: The ids of the first kind and the third.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.ids = frozenset(map(id, parameters))
        self._find_unreplicated()
        if runtime.lock.acquire(blocking=False):
            try:  # a parameter that seems to be in no model may have been added to one
                scans = bool(self.unreplicated_ids) or any(map(_is_outdated, runtime.replicas()))
                runtime.refresh(scans)
            finally:
                runtime.lock.release()
            if scans:
                self._find_unreplicated()

        self.local: dict[Replica, ModelMask] = {}
        for replica in runtime.replicas():
            if runtime.step_is_local(replica) and (mask := replica.mask_of_ids(self.ids)):
                self.local[replica] = mask
        for replica in self.local:
            self.ids -= replica.scan.ids
        self.replicated_ids = self.ids - self.unreplicated_ids if self.unreplicated_ids else self.ids

        self.synced: dict[ReplicaGroup, dict[Replica, ModelMask]] = {}
        for group in runtime.groups:
            if not group.closed:
                for replica in group.replicas:
                    if mask := replica.mask_of_ids(self.ids) & replica.owned:
                        self.synced.setdefault(group, {})[replica] = mask

    def _find_unreplicated(self) -> None:
        self.unreplicated_ids = self.ids
        for replica in runtime.replicas():
            if replica.scan.ids == self.ids:
                # This is the usual case. With the model's own set, every later question is answered by identity.
                self.ids, self.unreplicated_ids = replica.scan.ids, frozenset()
                return
            self.unreplicated_ids -= replica.scan.ids
