"""`batch.backward`: each part's loss is weighted and differentiated, and the losses are added up."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from instep._base.errors import ArgumentError, ArgumentTypeError, MismatchError
from instep._job.data.results import Results
from instep._runtime import Ended, Offer, Visit, Weight

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FORMS = [(dtype, is_cpu) for dtype in _DTYPES for is_cpu in (True, False)]  # a loss's is its place here, plus one


class Backward:
    name = "batch.backward"
    result: Any = None

    def __init__(self, reduction: str, inputs: Any, scaler: Any, device: torch.device | None) -> None:
        if reduction not in ("mean", "sum"):
            raise ArgumentError(f"reduction is {reduction!r}.\nPass 'mean' or 'sum', whichever the function returns.")
        if scaler is not None and not hasattr(scaler, "scale"):
            raise ArgumentTypeError(f"scaler is a {type(scaler).__name__}.\nPass a torch.amp.GradScaler.")
        self._is_mean, self._scaler, self._device = reduction == "mean", scaler, device
        # A generator of parameters would serve only one part.
        self._inputs = (
            list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, Tensor | dict) else inputs
        )

    def begin(self, label: str) -> None:
        self._outputs, self._form = Results(self.name, label), 0
        self._shares: list[Tensor | None] = []  # of the batch's loss, for each part

    def add(self, result: Any, weight: float, share: float, visit: Visit) -> None:
        has_outputs = isinstance(result, tuple) and len(result) == 2
        loss = result[0] if has_outputs else result
        if has_outputs:
            with torch.no_grad():
                self._outputs.add(result[1])
        self._shares.append(None)
        if loss is None:
            return
        self._form = 1 + _FORMS.index((_checked(loss).dtype, loss.is_cpu))
        if not self._is_mean:
            weight, share = Weight(visit.divisor, visit.weighing), 1.0
        # A part with no tokens has no share, and its mean may be NaN. The ranks may still need its backward pass.
        if share or visit.has_called_collectives:
            self._differentiate(weight * loss)
        if share:
            self._shares[-1] = loss.detach().reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * share

    def _differentiate(self, loss: Tensor) -> None:
        kind = loss.device.type
        # The caller may have put the whole call under autocast, which is for forward passes alone.
        with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext():
            (loss if self._scaler is None else self._scaler.scale(loss)).backward(inputs=self._inputs)

    def offer(self) -> Offer:
        number = sum(share.item() for share in self._shares if share is not None and share.is_cpu)
        return Offer(number, self._form, has_more=bool(self._outputs))

    def join(self, ended: Ended) -> None:
        loss = self._whole_loss(ended)
        with torch.no_grad():
            self.result = (loss, self._outputs.joined(ended)) if ended.has_more else loss

    def _whole_loss(self, ended: Ended) -> Tensor:
        if ended.form.disputed:
            raise MismatchError(
                "the parts' losses differ in their dtype, or in their kind of device.\nReturn None for a part that "
                "has no loss, and not a tensor that is made up."
            )
        if not ended.form:
            return torch.zeros((), device=self._device or "cpu")
        dtype, is_cpu = _FORMS[ended.form.value - 1]
        if is_cpu and not ended.summing.is_exact:
            return torch.tensor(ended.total, dtype=torch.float64, device="cpu").to(dtype)
        accelerator = None if is_cpu else torch.accelerator.current_accelerator()
        device = ended.group.device_of("cpu" if accelerator is None else accelerator.type)
        device = next((share.device for share in self._shares if share is not None), device)
        zero = torch.zeros((), dtype=torch.promote_types(dtype, torch.float32), device=device)
        with ended.group.operation():
            return ended.summing.add_up(ended.meeting.transport, self._shares, zero).to(dtype)


def _checked(loss: Any) -> Tensor:
    fix = "Return the part's loss as a tensor with one element, or (loss, outputs), or None."
    if not isinstance(loss, Tensor):
        raise ArgumentTypeError(f"the function of batch.backward returned a {type(loss).__name__}.\n{fix}")
    if loss.numel() != 1 or loss.dtype not in _DTYPES:
        raise ArgumentError(
            f"the function of batch.backward returned a tensor of {loss.dtype} with shape {list(loss.shape)}.\n{fix}"
        )
    return loss
