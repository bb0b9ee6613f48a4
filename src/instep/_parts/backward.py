"""What `batch.backward` does with each part's loss: it weights it, runs its backward pass, and adds the losses up."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep._engine.runtime import runtime
from instep._parts import fsdp
from instep._parts.context import LoopContext
from instep._parts.loop_end import LoopEnd, LoopReport
from instep._parts.outputs import PartResults
from instep._parts.outside_graphs import outside_graphs
from instep._parts.part import LocalPart
from instep._parts.purity.denominators import DenominatorCheck
from instep._parts.rollback import save_gradients_of
from instep._parts.stock_wrappers import refuse_stock_ddp
from instep._parts.unreplicated_inputs import UnreplicatedInputs
from instep._tensors.kinds import is_lazy
from instep._torch.autograd import graph_leaves
from instep._utils.errors import ArgumentError, ArgumentTypeError, MismatchError

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A header names a loss's type by its index here, plus one.
_LOSS_TYPES = [(dtype, is_cpu) for dtype in _DTYPES for is_cpu in (True, False)]


class BackwardOptions(NamedTuple):
    is_mean: bool
    inputs: list[Any] | None
    scaler: Any

    @property
    def input_ids(self) -> frozenset[int] | None:
        """The ids of the only tensors that can get a gradient, if they are known."""
        are_tensors = self.inputs is not None and all(isinstance(each, Tensor) for each in self.inputs)
        return frozenset(map(id, self.inputs or ())) if are_tensors else None


def checked_options(reduction: str, inputs: Any, scaler: Any) -> BackwardOptions:
    if reduction not in ("mean", "sum"):
        raise ArgumentError(f"reduction is {reduction!r}.\nPass 'mean' or 'sum', whichever the function returns.")
    if scaler is not None and not hasattr(scaler, "scale"):
        raise ArgumentTypeError(f"scaler is a {type(scaler).__name__}.\nPass a torch.amp.GradScaler.")
    if isinstance(inputs, Mapping):
        inputs = inputs.values()
    if inputs is not None:  # a generator of parameters would serve only one part
        is_one = isinstance(inputs, Tensor | torch.autograd.graph.GradientEdge) or not isinstance(inputs, Iterable)
        inputs = [inputs] if is_one else list(inputs)
    return BackwardOptions(reduction == "mean", inputs, scaler)


class BackwardCollector:
    """The collector of `batch.backward`. `label` names the pass, in the same words on all ranks."""

    def __init__(
        self, options: BackwardOptions, label: str, device: torch.device | None, compares_denominators: bool
    ) -> None:
        self._options, self._device = options, device
        self._outputs, self._loss_type = PartResults("batch.backward", label), 0
        self._weighted_losses: list[Tensor | None] = []  # one for each part
        self._inputs = UnreplicatedInputs(options.inputs or ())
        self._denominators, self._compares_denominators = DenominatorCheck(), compares_denominators
        self._result: Any = None
        outside_graphs.begin_pass()

    def add(self, result: Any, part: LocalPart, data: Any, loop: LoopContext) -> None:
        has_outputs = isinstance(result, tuple) and len(result) == 2
        loss, weight = result[0] if has_outputs else result, part.fraction if self._options.is_mean else 1.0
        if has_outputs:
            with torch.no_grad():
                self._outputs.add(result[1])
        self._weighted_losses.append(None)
        if isinstance(loss, Tensor):
            save_gradients_of(loss)
        earlier = self._inputs.set_aside()
        try:
            if loss is not None:
                self._add_loss(_checked(loss), weight, part, data, loop)
        finally:
            if self._inputs:
                self._inputs.collect(earlier, keeps_terms=loop.settings.summation.is_exact)
            outside_graphs.end_part()

    def add_padding(self, result: Any, loop: LoopContext) -> None:
        loss = result[0] if isinstance(result, tuple) and len(result) == 2 else result
        if loss is not None:
            with _giving_zeros(_checked(loss)), loop.backward():
                self._differentiate(0 * loss, retains_graph=outside_graphs.are_reached_by(loss))

    def _add_loss(self, loss: Tensor, weight: float, part: LocalPart, data: Any, loop: LoopContext) -> None:
        self._loss_type = 1 + _LOSS_TYPES.index((loss.dtype, loss.is_cpu))
        if loop.settings.is_check_due and len(loop.settings.ranks) > 1:
            refuse_stock_ddp(loss, loop.settings.input_ids)
        if self._compares_denominators:
            self._denominators.add_part(loss, part.fraction, part.sizes, data)
        # A part with no tokens has no weight, and its mean may be NaN. The ranks may still need its backward pass.
        if weight or loop.running.has_called_collectives:
            is_final = part.is_last and not (loop.may_be_padded or loop.settings.has_auto_parts)
            with contextlib.nullcontext() if weight else _giving_zeros(loss), loop.backward():
                self._differentiate(weight * loss, not is_final and outside_graphs.are_reached_by(loss))
        if weight:
            self._weighted_losses[-1] = (
                loss.detach().reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * weight
            )

    def _differentiate(self, loss: Tensor, retains_graph: bool) -> None:
        device_type, (_, inputs, scaler) = loss.device.type, self._options
        # The caller may have put the whole call under autocast, which is for forward passes alone.
        with (
            torch.autocast(device_type, enabled=False)
            if torch.is_autocast_enabled(device_type)
            else contextlib.nullcontext()
        ):
            (loss if scaler is None else scaler.scale(loss)).backward(inputs=inputs, retain_graph=retains_graph)

    def report(self) -> LoopReport:
        cpu_loss = sum(loss.item() for loss in self._weighted_losses if loss is not None and loss.is_cpu)
        return LoopReport(cpu_loss, self._loss_type, self._outputs.digest(), bool(self._denominators))

    def join(self, end: LoopEnd) -> None:
        if end.fields.has_denominators:
            self._denominators.compare(end.group)
        if self._inputs:
            self._inputs.add_up(end)
        loss = self._whole_loss(end)
        self._result = loss
        if end.fields.has_outputs:
            with torch.no_grad():
                self._result = loss, self._outputs.joined(end)

    def finish(self) -> Any:
        if self._inputs:
            self._inputs.finish()
        return self._result

    def _whole_loss(self, end: LoopEnd) -> Tensor:
        if end.fields.loss_type.differs:
            raise MismatchError(
                "the parts' losses differ in their dtype, or in their kind of device.\nReturn None for a part that "
                "has no loss, and not a tensor that is made up."
            )
        if not end.fields.loss_type:
            return torch.zeros((), device=self._device or "cpu")
        dtype, is_cpu = _LOSS_TYPES[end.fields.loss_type.value - 1]
        if is_cpu and not end.summation.is_exact:
            return torch.tensor(end.cpu_loss, dtype=torch.float64, device="cpu").to(dtype)
        accelerator = None if is_cpu else torch.accelerator.current_accelerator()
        device = end.group.device_of("cpu" if accelerator is None else accelerator.type)
        device = next((loss.device for loss in self._weighted_losses if loss is not None), device)
        zero = torch.zeros((), dtype=torch.promote_types(dtype, torch.float32), device=device)
        with end.group.collective_scope(), end.exchange.transport.bringing_no_model_state():
            return end.summation.add_up(end.exchange.transport, self._weighted_losses, zero).to(dtype)


@contextlib.contextmanager
def _giving_zeros(loss: Tensor) -> Iterator[None]:
    """Make this loss's backward pass add exact zeros. A weight of zero is not enough, since zero times NaN is NaN."""
    # A reentrant checkpoint hides its parameters from the graph.
    of_models = [each for replica in runtime.replicas() for each in replica.scan.parameters()]
    leaves = {id(each): each for each in (*graph_leaves([loss]), *of_models, *fsdp.gathered_parameters())}
    with contextlib.ExitStack() as hooks:
        for leaf in leaves.values():
            if leaf is not None and leaf.requires_grad and not is_lazy(leaf):
                hooks.enter_context(leaf.register_hook(_zeros_like))
        yield


def _zeros_like(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def _checked(loss: Any) -> Tensor:
    fix = "Return the part's loss as a tensor with one element, or (loss, outputs), or None."
    if not isinstance(loss, Tensor):
        raise ArgumentTypeError(f"the function of batch.backward returned a {type(loss).__name__}.\n{fix}")
    if loss.numel() != 1 or loss.dtype not in _DTYPES:
        raise ArgumentError(
            f"the function of batch.backward returned a tensor of {loss.dtype} with shape {list(loss.shape)}.\n{fix}"
        )
    return loss
