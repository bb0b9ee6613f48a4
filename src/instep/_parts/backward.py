"""`batch.backward`: each part's loss is weighted and differentiated, and the losses are added up."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep._parts.context import LoopContext
from instep._parts.loop import LocalPart
from instep._parts.loop_end import LoopEnd, LoopReport
from instep._parts.outputs import Results
from instep._parts.outside_graphs import outside_graphs
from instep._parts.purity.denominators import Denominators
from instep._parts.unreplicated_inputs import LooseInputs
from instep._utils.errors import ArgumentError, ArgumentTypeError, MismatchError

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FORMS = [(dtype, is_cpu) for dtype in _DTYPES for is_cpu in (True, False)]  # a loss's is its place here, plus one


class BackwardOptions(NamedTuple):
    is_mean: bool
    inputs: list[Any] | None
    scaler: Any

    @property
    def input_ids(self) -> frozenset[int] | None:
        """Identify the only tensors that can get a gradient, if they are known."""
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


class Backward:
    """`label` names this pass, in the same words on all ranks."""

    def __init__(
        self, options: BackwardOptions, label: str, device: torch.device | None, compares_denominators: bool
    ) -> None:
        self._options, self._device = options, device
        self._outputs, self._form = Results("batch.backward", label), 0
        self._shares: list[Tensor | None] = []  # of the batch's loss, for each part
        self._loose_inputs = LooseInputs(options.inputs or ())
        self._denominators, self._compares_denominators = Denominators(), compares_denominators
        self._result: Any = None
        outside_graphs.begin_pass()

    def add(self, result: Any, part: LocalPart, data: Any, loop: LoopContext) -> None:
        has_outputs = isinstance(result, tuple) and len(result) == 2
        loss, share = result[0] if has_outputs else result, part.fraction if self._options.is_mean else 1.0
        if has_outputs:
            with torch.no_grad():
                self._outputs.add(result[1])
        self._shares.append(None)
        earlier = self._loose_inputs.set_aside()
        try:
            if loss is not None:
                self._add_loss(_checked(loss), share, part, data, loop)
        finally:
            self._loose_inputs.take_part(earlier, keeps_apart=loop.settings.summation.is_exact)
            outside_graphs.end_part()

    def _add_loss(self, loss: Tensor, share: float, part: LocalPart, data: Any, loop: LoopContext) -> None:
        self._form = 1 + _FORMS.index((loss.dtype, loss.is_cpu))
        if self._compares_denominators:
            self._denominators.note_part(loss, part.fraction, part.sizes, data)
        # A part with no tokens has no share, and its mean may be NaN. The ranks may still need its backward pass.
        if share or loop.running.has_called_collectives:
            with loop.backward():
                self._differentiate(share * loss, not part.is_last and outside_graphs.are_reached_by(loss))
        if share:
            self._shares[-1] = loss.detach().reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * share

    def _differentiate(self, loss: Tensor, retains_graph: bool) -> None:
        kind, (_, inputs, scaler) = loss.device.type, self._options
        # The caller may have put the whole call under autocast, which is for forward passes alone.
        with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext():
            (loss if scaler is None else scaler.scale(loss)).backward(inputs=inputs, retain_graph=retains_graph)

    def report(self) -> LoopReport:
        number = sum(share.item() for share in self._shares if share is not None and share.is_cpu)
        return LoopReport(number, self._form, bool(self._outputs), bool(self._denominators))

    def join(self, ended: LoopEnd) -> None:
        if ended.fields.has_denominators:
            self._denominators.compare(ended.group)
        if self._loose_inputs:
            self._loose_inputs.add_up(ended)
        loss = self._whole_loss(ended)
        with torch.no_grad():
            self._result = (loss, self._outputs.joined(ended)) if ended.fields.has_outputs else loss

    def finish(self) -> Any:
        self._loose_inputs.finish()
        return self._result

    def _whole_loss(self, ended: LoopEnd) -> Tensor:
        if ended.fields.loss_type.differs:
            raise MismatchError(
                "the parts' losses differ in their dtype, or in their kind of device.\nReturn None for a part that "
                "has no loss, and not a tensor that is made up."
            )
        if not ended.fields.loss_type:
            return torch.zeros((), device=self._device or "cpu")
        dtype, is_cpu = _FORMS[ended.fields.loss_type.value - 1]
        if is_cpu and not ended.summation.is_exact:
            return torch.tensor(ended.cpu_loss, dtype=torch.float64, device="cpu").to(dtype)
        accelerator = None if is_cpu else torch.accelerator.current_accelerator()
        device = ended.group.device_of("cpu" if accelerator is None else accelerator.type)
        device = next((share.device for share in self._shares if share is not None), device)
        zero = torch.zeros((), dtype=torch.promote_types(dtype, torch.float32), device=device)
        with ended.group.collective_scope():
            return ended.summation.add_up(ended.exchange.transport, self._shares, zero).to(dtype)


def _checked(loss: Any) -> Tensor:
    fix = "Return the part's loss as a tensor with one element, or (loss, outputs), or None."
    if not isinstance(loss, Tensor):
        raise ArgumentTypeError(f"the function of batch.backward returned a {type(loss).__name__}.\n{fix}")
    if loss.numel() != 1 or loss.dtype not in _DTYPES:
        raise ArgumentError(
            f"the function of batch.backward returned a tensor of {loss.dtype} with shape {list(loss.shape)}.\n{fix}"
        )
    return loss
