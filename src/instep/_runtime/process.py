"""What this process follows: a group for each process group in use, and where training stands."""

from __future__ import annotations

import contextlib
import enum
import gc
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

from instep._base.errors import InstepError
from instep._base.timings import Clock
from instep._model.policy import Policy
from instep._model.replica import Replica
from instep._runtime.guard import Guard
from instep._runtime.loop import Loop
from instep._runtime.nesting import OuterPasses
from instep._runtime.run_settings import Run
from instep._runtime.same_seed import SameSeed
from instep._runtime.sampler_passes import Passes
from instep._sync.drift import last_look
from instep._sync.drift.strays import Strays
from instep._sync.group import Group
from instep._sync.parts import Parts
from instep._torch.distributed import is_registered
from instep._torch.tensors import identities
from instep._transport import default_group
from instep._transport.connect import connect


class Phase(enum.Enum):
    """Whether a backward is running, and how sure it is to reach a followed parameter."""

    OUTSIDE = enum.auto()
    POSSIBLE = enum.auto()  # a reentrant checkpoint hides its parameters from the graph
    CERTAIN = enum.auto()


def _finish(group: Group) -> None:
    try:
        last_look.take(group)
    finally:
        group.close()


class Runtime:
    def __init__(self) -> None:
        self._refusals: dict[str, str] = {}  # for each hook into torch, why it failed, if it did
        self._forget()

    def _forget(self) -> None:
        # In the order of their making, which is collective, and so the same wherever two groups meet.
        self.groups: list[Group] = []
        self.lock = threading.RLock()
        self.phase = Phase.OUTSIDE
        self.policy = Policy()  # for all models at once
        # Replicas that nobody follows yet, each with the call to make once a backward reaches it.
        self.dormant: weakref.WeakKeyDictionary[Replica, Callable[[], object]] = weakref.WeakKeyDictionary()
        self.passes = Passes()
        self.parts = Parts[Loop]()
        self.run = Run()
        self.guard = Guard()
        self.same_seed = SameSeed()
        self.strays = Strays()
        self._steps_elsewhere = 0  # before a restart, or in groups that are gone
        self.clock = Clock()
        self.outer_passes = OuterPasses()
        self._local: dict[int, object] = {}  # the identities of parameters that are local on purpose
        self._scalers: weakref.WeakValueDictionary[int, GradScaler] = weakref.WeakValueDictionary()
        self._ever_followed = WeakIdKeyDictionary()
        self._places = WeakIdKeyDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._process_groups: dict[Group, weakref.ref[dist.ProcessGroup] | None] = {}
        self._owns_default_group = False

    def hook_once(self, name: str, hook_into_torch: Callable[[], None]) -> None:
        if name not in self._refusals:
            self._refusals[name] = ""
            try:
                hook_into_torch()
            except InstepError as error:
                self._refusals[name] = str(error)
        if self._refusals[name]:
            raise InstepError(self._refusals[name])

    def replicas(self) -> list[Replica]:
        replicas = []
        for group in self.groups:
            replicas += group.replicas
        return replicas

    def find(self, module: nn.Module) -> tuple[Group, Replica] | None:
        return next(
            ((g, replica) for g in self.groups for replica in g.replicas if replica.scan.root() is module), None
        )

    def note_followed(self, module: nn.Module, replica: Replica) -> None:
        self._ever_followed[module] = True
        self.dormant.pop(replica, None)
        self._note_local([p for p in module.parameters() if id(p) in replica.scan.ignored])

    def release(self, group: Group, replica: Replica) -> None:
        self._note_local(list(replica.named_parameters().values()))
        group.release([replica])

    def _note_local(self, parameters: list[Any]) -> None:
        """This outlasts their model, which may be a container that is dropped at once."""
        self._local.update((id(identity), identity) for identity in identities(parameters))

    def not_local_on_purpose(self, parameters: list[Tensor]) -> list[Tensor]:
        ignored = frozenset[int]().union(*(replica.scan.ignored for replica in self.replicas()))
        pairs = zip(parameters, identities(parameters), strict=True)
        return [each for each, identity in pairs if id(each) not in ignored and id(identity) not in self._local]

    def remember_scaler(self, scaler: GradScaler) -> None:
        self._scalers[id(scaler)] = scaler

    def scalers(self) -> list[GradScaler]:
        """Give the loss scalers, in the order of their first use."""
        return list(self._scalers.values())

    def was_released(self, module: nn.Module) -> bool:
        return module in self._ever_followed and self.find(module) is None

    def wake_at_backward(self, replica: Replica, wake: Callable[[], object]) -> None:
        self.dormant[replica] = wake

    def place_of(self, layer: nn.Module) -> str:
        """Its name in a replicated model, if it was in one when this was first asked."""
        if layer not in self._places:
            roots = [root for replica in self.replicas() if (root := replica.scan.root()) is not None]
            self._places[layer] = next((n for root in roots for n, part in root.named_modules() if part is layer), "")
        return str(self._places[layer])

    def backward_is_local(self, replica: Replica) -> bool:
        return self.policy.backward_is_local or replica.policy.backward_is_local

    def step_is_local(self, replica: Replica) -> bool:
        return self.policy.step_is_local or replica.policy.step_is_local

    @contextlib.contextmanager
    def paused(self, replicas: Sequence[Replica]) -> Iterator[None]:
        """Keep backward passes local for these replicas, or for all if there are none."""
        policies = [replica.policy for replica in replicas] or [self.policy]
        for policy in policies:
            policy.pause()
        try:
            yield
        finally:
            for policy in policies:
                policy.resume()
            for replica in replicas or self.replicas():
                replica.ledger.note_local_work()  # a peer may have had a batch, even if this rank had none

    @property
    def steps(self) -> int:
        """Count the run's optimizer steps, as the ranks have agreed on them. So an idle rank counts them too."""
        return self._steps_elsewhere + sum(group.agreed.steps for group in self.groups)

    def set_steps(self, steps: int) -> None:
        self._steps_elsewhere += steps - self.steps

    def note_step(self, optimizer: Optimizer, groups: int) -> None:
        self._steps_elsewhere -= groups - 1  # each of them counts this one step
        self.passes.note_training()
        self._optimizers.pop(id(optimizer), None)
        self._optimizers[id(optimizer)] = optimizer

    def _known_optimizers(self) -> list[Optimizer]:
        """Give the optimizers that have stepped, in the order of their last steps."""
        return list(self._optimizers.values())

    def group_for(
        self, given: dist.ProcessGroup | None, device: torch.device | None = None, timeout: float | None = None
    ) -> Group:
        """Find or make the engine's group for a process group.

        Making it is collective. Without any process group, it is one for this process alone.
        `device` is that of the model, if the caller has one. It decides the backend of a group that starts here.
        """
        if given is None and not dist.is_initialized() and default_group.start(device, timeout, self.guard.seat):
            self._owns_default_group = True
        if (group := self.existing_group(given)) is not None:
            if timeout is not None and group.link is not None:
                group.link.waiter.set_timeout(timeout)
            return group
        process_group = dist.group.WORLD if given is None else given
        transport, topics = connect(process_group, timeout), (self.passes, self.same_seed)
        group = Group(transport, self._launch_owed, self._known_optimizers, topics, self.strays, self.parts, self.clock)
        self._tie(group, process_group)
        self.groups.append(group)
        return group

    def existing_group(self, given: dist.ProcessGroup | None) -> Group | None:
        process_group = dist.group.WORLD if given is None else given
        for group, reference in self._process_groups.items():
            if not group.closed and (reference() if reference else None) is process_group:
                return group
        return None

    def _tie(self, group: Group, process_group: dist.ProcessGroup | None) -> None:
        is_exiting = sys.is_finalizing  # by then the group is closed, and this module's names may be gone

        def finish(_: object) -> None:
            if not is_exiting():
                _finish(group)

        # A strong reference would keep the user's store alive, and with it the keys of a destroyed group.
        self._process_groups[group] = None if process_group is None else weakref.ref(process_group, finish)

    def replace_ranks(self, group: Group, place: default_group.Place, check: Callable[[], None]) -> None:
        """Make the default process group anew, and move its group there. The caller adds the models again.

        `check` raises when the ranks should not be waited for any longer.
        """
        group.close()
        default_group.start_again(place, check)
        self._owns_default_group = True
        self._tie(group, dist.group.WORLD)
        group.start_afresh(connect(dist.group.WORLD, place.timeout, check))

    def _launch_owed(self) -> None:
        for group in self.groups:
            if not group.closed:
                group.queue.launch_owed()

    def refresh(self, scans: bool = True) -> None:
        """Catch up with the user's changes, unless a backward is using the present view."""
        if self.phase == Phase.OUTSIDE:
            for group, reference in list(self._process_groups.items()):
                if reference is not None and not ((alive := reference()) is not None and is_registered(alive)):
                    group.close()
                if group.closed and not any(map(group.is_needed, group.replicas)):
                    self.drop(group)
                elif scans:
                    group.refresh()

    def drop(self, group: Group) -> None:
        group.release(group.replicas)
        self._steps_elsewhere += group.agreed.steps
        self.groups = [other for other in self.groups if other is not group]
        del self._process_groups[group]

    def refuse_outgrown(self, group: Group) -> None:
        if self._process_groups[group] is None and dist.is_initialized() and dist.get_world_size() > 1:
            raise InstepError(
                "a model was replicated before the process group existed, so it would train alone.\n"
                "Call instep.replicate after torch.distributed.init_process_group."
            )

    @contextlib.contextmanager
    def in_backward(self, phase: Phase) -> Iterator[None]:
        self.phase = phase
        try:
            yield
        finally:
            self.phase = Phase.OUTSIDE
            for group in self.groups:
                group.queue.close()

    @contextlib.contextmanager
    def between_backwards(self, name: str) -> Iterator[None]:
        if self.phase != Phase.OUTSIDE:
            raise InstepError(f"instep.{name} was called during a backward pass.\nCall it before or after.")
        with self.lock:
            self.refresh()
            yield

    def close_at_exit(self) -> None:
        groups, self.groups = self.groups, []
        for group in groups:
            _finish(group)
        if self._owns_default_group:
            default_group.stop(any(link.waiter.neighbours.verdict for group in groups if (link := group.link)))

    def forget_in_child(self) -> None:
        """A forked worker is no rank, so its models are local."""
        if self.groups:  # the parent's garbage may hold a process group, whose destructor would wait for ever here
            gc.freeze()
        for group in self.groups:
            group.close(in_forked_child=True)
        self.run.forget_in_child()
        self._forget()
