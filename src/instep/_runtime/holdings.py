"""Finds the groups and replicas that the parameters of an optimizer, or of a call to clip, belong to."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from instep._model.replica import Replica
from instep._protocol.masks import ModelMask
from instep._runtime.state import Runtime
from instep._sync.group import Group


class Holdings:
    def __init__(self, runtime: Runtime, parameters: Sequence[Tensor]) -> None:
        ids = frozenset(map(id, parameters))
        # Usually they are just one model's. With its own set, every later question is answered by identity.
        whole = next((replica.scan.ids for replica in runtime.replicas() if replica.scan.ids == ids), None)
        self.foreign = frozenset() if whole else ids.difference(*(replica.scan.ids for replica in runtime.replicas()))
        ids = whole or ids
        if runtime.lock.acquire(blocking=False):
            try:
                scans = bool(self.foreign) or any(replica.scan.outdated for replica in runtime.replicas())
                runtime.refresh(scans)
            finally:
                runtime.lock.release()
            self.foreign = ids.difference(*(r.scan.ids for r in runtime.replicas())) if scans else self.foreign
        paused = [replica for replica in runtime.replicas() if runtime.step_is_local(replica)]
        self.local = {replica: held for replica in paused if (held := replica.holding(ids))}
        self.ids = ids.difference(*(replica.scan.ids for replica in self.local)) if self.local else ids
        self.followed = self.ids - self.foreign if self.foreign else self.ids
        self.shared: dict[Group, dict[Replica, ModelMask]] = {}
        for group in runtime.groups:
            for replica in () if group.closed else group.replicas():
                if held := replica.holding(self.ids) & replica.owned:
                    self.shared.setdefault(group, {})[replica] = held
