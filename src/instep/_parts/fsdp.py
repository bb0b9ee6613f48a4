"""Runs a batch's parts on a model that is under torch's FSDP2.

FSDP's forward and backward passes are collective, so all ranks must run equally many. A rank that has fewer parts makes
up for them with *padding*: it runs a part again, with weight zero. The ranks also exchange headers before each of
FSDP's collectives. So an exception or another path on one rank is an error on all, where it would be a hang.
"""

from __future__ import annotations

import contextlib
import gc
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from instep._engine.broadcast import whole_models
from instep._engine.hooks.install import watch_training
from instep._engine.model.gradient_state import TensorVersions
from instep._engine.model.replica import Replica
from instep._engine.runtime import group_of, runtime
from instep._engine.state import TrainingState
from instep._parts.context import LoopContext
from instep._parts.gradients import write_refusal
from instep._parts.part import LocalPart
from instep._parts.rerun import ModelsAsFound, copy_of
from instep._protocol.agreed import ReplicaOptions
from instep._protocol.sync_points import SyncReason
from instep._tensors import packing
from instep._torch import fsdp
from instep._torch.autograd import call_after_backward
from instep._torch.tensors import is_dtensor
from instep._utils.errors import RefusalError

_SENDING_A_PART = "the start of FSDP2's forward pass, for ranks that have no part"
_PATHS_DIFFER = "Let every part run the same modules, and give the same parameters a gradient."
_MAX_16_BIT_PARTS = 16  # a sum of so many bfloat16 numbers typically has twice the error of one rounding
_known: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_cannot_go_on: weakref.WeakSet[Any] = weakref.WeakSet()  # parameter groups that an error has left in mid-pass
_latest: ShardedPass | None = None


def prepare(process_group: dist.ProcessGroup | None) -> None:
    """Get ready for any model that has been sharded since the last pass. Collective, if it has buffers."""
    if not (modules := fsdp.sharded_modules()) or all(module in _known for module in modules):
        return
    del modules
    gc.collect()  # so that all ranks see the same ones
    runtime.hook_once("FSDP2", _patch_fsdp)
    new = [module for module in fsdp.sharded_modules() if module not in _known]
    _known.update(new)
    inner = {child for module in new for child in module.modules() if child is not module}
    inner.update(module for replica in runtime.replicas() for module in replica.scan.modules())
    for module in new:
        module.reshard()
    for root in (module for module in new if module not in inner):
        _replicate_the_rest(root, process_group)


def _patch_fsdp() -> None:
    fsdp.intercept_collectives(_before_use, _before_gather, _around_reduce)
    fsdp.defer_all_reduces(lambda: (current := _running_pass()) is not None and current.has_more_parts)


def _replicate_the_rest(root: nn.Module, process_group: dist.ProcessGroup | None) -> None:
    """Replicate what FSDP leaves alone: persistent buffers, such as BatchNorm's, and its `ignored_params`."""
    sharded = {name for name, parameter in root.named_parameters(remove_duplicate=False) if is_dtensor(parameter)}
    sharded |= {name for name, buffer in root.named_buffers(remove_duplicate=False) if is_dtensor(buffer)}
    replica = Replica(root, sharded.__contains__, ReplicaOptions())
    if replica.names or replica.scan.buffers():
        watch_training()
        whole_models.add_model(group_of(process_group), replica, "everything")
        runtime.add_replicated(root, replica)


def keeping_in_step(
    loop: LoopContext, parts: Sequence[LocalPart], run_padding: Callable[[LocalPart], None]
) -> contextlib.AbstractContextManager[None]:
    """Surround this rank's parts. If they have used FSDP2, the context ends with any padding that is needed."""
    global _latest
    _latest = ShardedPass(loop, parts) if _known else None
    return contextlib.nullcontext() if _latest is None else _latest.running(run_padding)


class ShardedPass:
    """One pass over a batch, in a process that has a sharded model. The function may or may not use that model."""

    def __init__(self, loop: LoopContext, parts: Sequence[LocalPart]) -> None:
        self.loop, self._own_parts = loop, len(parts)
        self.groups: weakref.WeakSet[Any] = weakref.WeakSet()  # the parameter groups that it has used
        loop.may_be_padded = len(parts) < loop.settings.most_parts
        needs_a_spare = parts and (loop.may_be_padded or loop.settings.leaves_ranks_out)
        self._spare = copy_of(parts[0].inputs) if needs_a_spare else None
        self._gradients: dict[int, TensorVersions] = {}  # by each group's first parameter, after its last reduce
        self._not_all_reduced: dict[int, list[str]] = {}  # likewise: the names of gradients that wait for the last part

    @property
    def has_more_parts(self) -> bool:
        """Whether another part, or padding, follows the one that is running."""
        return self.loop.parts_run + 1 < self.loop.settings.most_parts

    @contextlib.contextmanager
    def running(self, run_padding: Callable[[LocalPart], None]) -> Iterator[None]:
        try:
            yield
            if self.groups if self._own_parts else self._exchange_a_part():
                self._pad(run_padding)
            if self._not_all_reduced:
                _refuse("a module that some parts train, and not the last", _PATHS_DIFFER)
        except BaseException:
            if self.groups and not fsdp.reset_after_error(fsdp.sharded_modules(), list(self.groups)):
                _cannot_go_on.update(self.groups)
            raise
        finally:
            self._spare = None
        for group in self.groups:
            # After a forward pass alone, the root keeps its gathered weights, which would miss the optimizer's step.
            if group.reshard_after_backward:
                group.reshard()

    def _pad(self, run_padding: Callable[[LocalPart], None]) -> None:
        if count := self.loop.settings.most_parts - self._own_parts:
            models = ModelsAsFound(self.loop)
            for _ in range(count):
                assert self._spare is not None
                with models.restored():
                    run_padding(LocalPart(copy_of(self._spare), None, seed_key=(), weight=0, fraction=0, is_last=False))
                self.loop.parts_run += 1

    def _exchange_a_part(self) -> bool:
        """Send a part to the ranks that have none. Return False if the others have not come, as they use no FSDP."""
        group = self.loop.group
        with group.collective_scope():
            if (exchange := group.optional_barrier(_SENDING_A_PART)) is None:
                return False
            # It may be any object that a DataLoader's worker could send, so it is pickled too.
            pickled = pickle.dumps(self._spare) if self._own_parts else b""
            sizes = group.control.gather(len(pickled))
            source = next(rank for rank, size in enumerate(sizes) if size)
            own = pickled if group.control.rank == source else bytes(sizes[source])
            exchange.transport.data.broadcast([data := torch.frombuffer(bytearray(own), dtype=torch.uint8)], source)
        self._spare = self._spare or pickle.loads(packing.to_bytes(data))
        return True

    def use(self, group: Any) -> None:
        """Check that a parameter group can be used in this pass."""
        settings, is_first = self.loop.settings, not self.groups
        for option in settings.options_that_fsdp_lacks:
            _refuse(option, f"Leave out {option}, or use instep.replicate in place of fully_shard.")
        if fsdp.ranks_of(group) != sorted(settings.ranks):
            _refuse(
                "a mesh of other ranks than those that share the batch",
                "Pass instep.Batches the process_group of the mesh that fully_shard got.",
            )
        if not (settings.input_ids or frozenset()).isdisjoint(map(id, fsdp.sharded_parameters(group))):
            _refuse(
                "sharded parameters in inputs=", "Leave out inputs=, and freeze the rest with requires_grad_(False)."
            )
        has_one_backward = not settings.trains and torch.is_grad_enabled()  # for all parts, as in `batch.map`
        if has_one_backward and settings.most_parts > _MAX_16_BIT_PARTS and fsdp.trains_in_half_precision(group):
            _refuse(
                f"a 16-bit param_dtype and over {_MAX_16_BIT_PARTS} parts on a rank in batch.map, since autograd would "
                "add the parts' gradients in that precision",
                "Take fewer parts, or use torch.autocast in place of param_dtype. To evaluate, use torch.no_grad().",
            )
        if group in _cannot_go_on:
            _refuse("a model whose last pass has failed, on this torch", "Use torch 2.13 or later, or build it again.")
        self.groups.add(group)
        self.loop.running.has_called_collectives = self.loop.uses_fsdp = True
        if is_first and self._own_parts and settings.leaves_ranks_out:
            self._exchange_a_part()

    def wait_for_all(self, doing: str, subject: str) -> None:
        with self.loop.group.collective_scope():
            self.loop.group.barrier(SyncReason.FSDP, doing, subject)

    def reduce(self, run: Callable[[], Any], arguments: dict[str, Any], names: list[str]) -> Any:
        """Reduce one part's gradients of a parameter group."""
        parameters = [each.sharded_param for each in arguments["fsdp_params"]]
        key = id(parameters[0])
        if key in self._gradients and not self._gradients[key].matches(_gradient_versions(parameters)):
            raise write_refusal("a sharded model")
        # The parts' losses are weighted already, so the gradients are summed.
        arguments.update(gradient_divide_factor=1.0, force_sum_reduction_for_comms=True)
        if arguments["all_reduce_group"] is not None:  # hybrid sharding
            if self._not_all_reduced.pop(key, names) != names:
                _refuse("parameters that some parts train, and others not", _PATHS_DIFFER)
            if self.has_more_parts:
                self._not_all_reduced[key] = names
        result = run()
        self._gradients[key] = _gradient_versions(parameters)
        return result


def _gradient_versions(parameters: Sequence[torch.Tensor]) -> TensorVersions:
    return TensorVersions.of([parameter.grad for parameter in parameters])


def _refuse(what: str, fix: str) -> NoReturn:
    raise RefusalError(f"under FSDP2, a batch cannot run with {what}.\n{fix}")


def _running_pass() -> ShardedPass | None:
    return _latest if _latest is not None and _latest.loop.running is runtime.state.loop else None


def _watching_pass() -> ShardedPass | None:
    """Return the pass that is running, or else the `batch.map` whose results may be in a backward pass now."""
    is_watching = _latest is not None and _latest.groups and _latest.loop.running.batch == runtime.state.batch
    return _latest if is_watching else None


def gathered_parameters() -> list[torch.Tensor]:
    """List the tensors that stand for sharded parameters in the graphs of the running pass."""
    groups = [] if (current := _running_pass()) is None else list(current.groups)
    return [parameter for group in groups for parameter in fsdp.unsharded_parameters(group)]


def check_end_of_backward() -> None:
    """Have the running backward pass, through a result of `batch.map`, refuse to end with unreduced gradients."""
    if (current := _watching_pass()) is None:
        return
    groups = list(current.groups)

    def check() -> None:
        left = (each.grad for group in groups if group.reduce_grads for each in fsdp.unsharded_parameters(group))
        if any(gradient is not None for gradient in left):
            fsdp.reset_after_error(fsdp.sharded_modules(), groups)
            _refuse("a reentrant checkpoint round a sharded module, in batch.map", "Pass use_reentrant=False.")

    call_after_backward(lambda: call_after_backward(check))  # twice, so that it comes after FSDP's own callback


def _before_use(group: Any) -> None:
    if (current := _running_pass()) is not None and group not in current.groups:
        current.use(group)


def _before_gather(name: str) -> None:
    if (current := _watching_pass()) is not None:
        current.wait_for_all(f"FSDP2's all-gather of {name}", name)


def _around_reduce(run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    if (current := _watching_pass()) is None:
        return run()
    if runtime.state.current is TrainingState.PART_FORWARD:
        _refuse("a backward() inside the function of a part", "Return the loss to batch.backward.")
    names = fsdp.names_of(arguments["fsdp_params"])
    current.wait_for_all(f"FSDP2's reduce-scatter of {len(names)} gradients, from {names[0]} on", " ".join(names))
    if current is _running_pass():
        return current.reduce(run, arguments, names)
    arguments["gradient_divide_factor"] = None  # the backward pass of `map`'s result counts on the mean
    return run()
