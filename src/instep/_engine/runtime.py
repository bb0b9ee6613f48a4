"""The engine's one object in this process: a `ReplicaGroup` for each process group in use, and what they share."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from instep._engine.counters import Counters
from instep._engine.diagnostics.checks import Diagnostics
from instep._engine.drift import final_check
from instep._engine.fault_tolerance import FaultTolerance
from instep._engine.group import ReplicaGroup, SharedByGroups
from instep._engine.model.replica import Replica
from instep._engine.model.sync_policy import SyncPolicy
from instep._engine.run_state import RunState
from instep._engine.state import StateMachine
from instep._torch.distributed import is_registered
from instep._torch.tensors import identity_tokens
from instep._torch.timings import Clock
from instep._transport import default_group
from instep._transport.connect import connect
from instep._utils.errors import ArgumentError, ArgumentTypeError, InstepError
from instep._utils.launchers import rank_and_world_size


class Runtime:
    def __init__(self) -> None:
        self._hook_errors: dict[str, str] = {}  # for each hook into torch, why it failed, if it did
        self._reset()

    def _reset(self) -> None:
        # In the order of their making. That is collective, so any two ranks have their common groups in one order.
        self.groups: list[ReplicaGroup] = []
        self.lock = threading.RLock()  # held during a backward pass and a sync
        self.clock = Clock()
        self.state = StateMachine(self.lock, self.clock)
        self.counters = Counters()
        self.diagnostics = Diagnostics()
        self.run = RunState()
        self.fault_tolerance = FaultTolerance()
        self.sync_policy = SyncPolicy()  # for all models at once
        # Unpickled drop-ins, each with the call that replicates it once a backward pass reaches it.
        self.dormant: weakref.WeakKeyDictionary[Replica, Callable[[], object]] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._shared = SharedByGroups(self.state, self.clock, self.diagnostics, self._optimizers, [])
        self._process_groups: dict[ReplicaGroup, weakref.ref[dist.ProcessGroup] | None] = {}
        self._owns_default_group = False
        self._steps_elsewhere = 0  # before a restart, or in groups that are gone
        self._local: dict[int, object] = {}  # the identities of parameters that are local on purpose
        self._scalers: weakref.WeakValueDictionary[int, GradScaler] = weakref.WeakValueDictionary()
        self._ever_replicated = WeakIdKeyDictionary()
        self._layer_names = WeakIdKeyDictionary()

    def hook_once(self, name: str, hook_into_torch: Callable[[], None]) -> None:
        """Install a hook at the first call with its name. If that has failed, every call raises."""
        if name not in self._hook_errors:
            self._hook_errors[name] = ""
            try:
                hook_into_torch()
            except InstepError as error:
                self._hook_errors[name] = str(error)
        if self._hook_errors[name]:
            raise InstepError(self._hook_errors[name])

    @contextlib.contextmanager
    def outside_backward(self, name: str) -> Iterator[None]:
        """Surround the public function of this name, which may not be called from a gradient hook."""
        if self.state.in_backward:
            raise InstepError(f"instep.{name} was called during a backward pass.\nCall it before or after.")
        with self.lock:
            self.refresh()
            yield

    # Models

    def replicas(self) -> list[Replica]:
        replicas = []
        for group in self.groups:
            replicas += group.replicas
        return replicas

    def find(self, module: nn.Module) -> tuple[ReplicaGroup, Replica] | None:
        pairs = ((group, replica) for group in self.groups for replica in group.replicas)
        return next((pair for pair in pairs if pair[1].scan.root() is module), None)

    def add_replicated(self, module: nn.Module, replica: Replica) -> None:
        self._ever_replicated[module] = True
        self.dormant.pop(replica, None)
        self._mark_local([p for p in module.parameters() if id(p) in replica.scan.ignored])

    def release(self, group: ReplicaGroup, replica: Replica) -> None:
        self._mark_local(list(replica.named_parameters().values()))
        group.release([replica])

    def was_released(self, module: nn.Module) -> bool:
        return module in self._ever_replicated and self.find(module) is None

    def _mark_local(self, parameters: list[Any]) -> None:
        # This outlasts their model, which may be a container that is dropped at once.
        self._local.update((id(identity), identity) for identity in identity_tokens(parameters))

    def not_local_on_purpose(self, parameters: list[Tensor]) -> list[Tensor]:
        """Leave out the parameters that the script has named in `ignore`, or released."""
        ignored = frozenset[int]().union(*(replica.scan.ignored for replica in self.replicas()))
        pairs = zip(parameters, identity_tokens(parameters), strict=True)
        return [each for each, identity in pairs if id(each) not in ignored and id(identity) not in self._local]

    def layer_name(self, layer: nn.Module) -> str:
        """Return the layer's name in a replicated model, if it was in one when this was first asked."""
        if layer not in self._layer_names:
            roots = [root for replica in self.replicas() if (root := replica.scan.root()) is not None]
            names = (name for root in roots for name, module in root.named_modules() if module is layer)
            self._layer_names[layer] = next(names, "")
        return str(self._layer_names[layer])

    def backward_is_local(self, replica: Replica) -> bool:
        return self.sync_policy.backward_is_local or replica.sync_policy.backward_is_local

    def step_is_local(self, replica: Replica) -> bool:
        return self.sync_policy.step_is_local or replica.sync_policy.step_is_local

    @contextlib.contextmanager
    def no_sync(self, replicas: Sequence[Replica]) -> Iterator[None]:
        """Keep backward passes local for these replicas, or for all if there are none."""
        policies = [replica.sync_policy for replica in replicas] or [self.sync_policy]
        for policy in policies:
            policy.enter_no_sync()
        try:
            yield
        finally:
            for policy in policies:
                policy.exit_no_sync()
            for replica in replicas or self.replicas():
                replica.gradient_state.had_no_sync = True  # another rank may have, even if this one had no batch

    # Optimizers

    @property
    def steps(self) -> int:
        """The run's optimizer steps, as the ranks have agreed on them. So a rank that is idle counts them too."""
        return self._steps_elsewhere + sum(group.agreed.steps for group in self.groups)

    def set_steps(self, steps: int) -> None:
        self._steps_elsewhere += steps - self.steps

    def count_step(self, optimizer: Optimizer, groups: int) -> None:
        """Record a step on parameters that are replicated in so many groups, each of which counts it too."""
        self._steps_elsewhere -= groups - 1
        self.counters.training += 1
        self._optimizers.pop(id(optimizer), None)
        self._optimizers[id(optimizer)] = optimizer

    def remember_scaler(self, scaler: GradScaler) -> None:
        self._scalers[id(scaler)] = scaler

    def scalers(self) -> list[GradScaler]:
        """List the loss scalers, in the order of their first use."""
        return list(self._scalers.values())

    # Process groups

    def group_for(
        self, given: dist.ProcessGroup | None, device: torch.device | None = None, timeout: float | None = None
    ) -> ReplicaGroup:
        """Find or make the engine's group for a process group. Making it is collective.

        With no process group and no launcher, it is a group of this process alone. `device` is the model's, if the
        caller has one, and decides the backend of a default process group that is started here.
        """
        rendezvous = self.fault_tolerance.rendezvous_info
        if given is None and not dist.is_initialized() and default_group.start(device, timeout, rendezvous):
            self._owns_default_group = True
        if (group := self.existing_group(given)) is not None:
            if timeout is not None and group.link is not None:
                group.link.waiter.set_timeout(timeout)
            return group
        process_group = dist.group.WORLD if given is None else given
        group = ReplicaGroup(connect(process_group, timeout), self._shared)
        self._close_with(group, process_group)
        self.groups.append(group)
        return group

    def existing_group(self, given: dist.ProcessGroup | None) -> ReplicaGroup | None:
        process_group = dist.group.WORLD if given is None else given
        for group, reference in self._process_groups.items():
            if not group.closed and (reference() if reference else None) is process_group:
                return group
        return None

    def _close_with(self, group: ReplicaGroup, process_group: dist.ProcessGroup | None) -> None:
        """Have the group close when its process group is garbage-collected."""
        is_exiting = sys.is_finalizing  # by then the group is closed, and this module's names may be gone

        def finish(_: object) -> None:
            if not is_exiting():
                _check_and_close(group)

        # A strong reference would keep the user's store alive, and with it the keys of a destroyed group.
        self._process_groups[group] = None if process_group is None else weakref.ref(process_group, finish)

    def replace_ranks(self, group: ReplicaGroup, spec: default_group.GroupSpec, check: Callable[[], None]) -> None:
        """Make the default process group anew, and move its group there. The caller adds the models again.

        `check` raises when the ranks should not be waited for any longer.
        """
        group.close()
        default_group.replace(spec, check)
        self._owns_default_group = True
        self._close_with(group, dist.group.WORLD)
        group.reset(connect(dist.group.WORLD, spec.timeout, check))

    def refresh(self, scans: bool = True) -> None:
        """Notice destroyed process groups and changed models, unless a backward pass relies on the present view."""
        if not self.state.in_backward:
            for group, reference in list(self._process_groups.items()):
                if reference is not None and not ((alive := reference()) is not None and is_registered(alive)):
                    group.close()
                if group.closed and not any(map(group.is_needed, group.replicas)):
                    self.drop(group)
                elif scans:
                    group.refresh()

    def drop(self, group: ReplicaGroup) -> None:
        group.release(group.replicas)
        self._steps_elsewhere += group.agreed.steps
        self.groups = [other for other in self.groups if other is not group]
        del self._process_groups[group]

    def refuse_if_made_too_early(self, group: ReplicaGroup) -> None:
        if self._process_groups[group] is None and dist.is_initialized() and dist.get_world_size() > 1:
            raise InstepError(
                "a model was replicated before the process group existed, so it would train alone.\n"
                "Call instep.replicate after torch.distributed.init_process_group."
            )

    def close_at_exit(self) -> None:
        groups, self.groups = self.groups, []
        for group in groups:
            _check_and_close(group)
        if self._owns_default_group:
            default_group.stop(any(link.waiter.monitor.failure for group in groups if (link := group.link)))

    def forget_in_child(self) -> None:
        """Make all models local in a forked process, such as a DataLoader's worker. It is no rank."""
        if self.groups:  # the parent's garbage may hold a process group, whose destructor would wait for ever here
            gc.freeze()
        for group in self.groups:
            group.close(in_forked_child=True)
        self.run.forget_in_child()
        self._reset()


def _check_and_close(group: ReplicaGroup) -> None:
    try:
        final_check.run(group)
    finally:
        group.close()


runtime = Runtime()
atexit.register(runtime.close_at_exit)
os.register_at_fork(after_in_child=runtime.forget_in_child)


def group_of(given: dist.ProcessGroup | None) -> ReplicaGroup:
    """Return the engine's group for a `process_group` argument."""
    return runtime.group_for(check_group(given))


def check_group(given: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    if isinstance(given, int) and given == dist.GroupMember.NON_GROUP_MEMBER:
        raise ArgumentError("this rank is not in process_group.\nMake the call on the group's members only.")
    fix = "Pass a group from torch.distributed.new_group."
    if not isinstance(given, dist.ProcessGroup | None):
        raise ArgumentTypeError(f"process_group is a {type(given).__name__}.\n{fix}")
    if given is not None and not is_registered(given):
        raise ArgumentError(f"process_group has been destroyed.\n{fix}")
    return given


def own_rank(process_group: dist.ProcessGroup | None) -> tuple[int, int]:
    """Return this rank and the world size. It starts no process group, so one rank alone may ask."""
    if (rendezvous := runtime.fault_tolerance.rendezvous_info) is not None:
        return rendezvous.rank, rendezvous.world_size
    if dist.is_initialized():
        return dist.get_rank(process_group), dist.get_world_size(process_group)
    return rank_and_world_size()
