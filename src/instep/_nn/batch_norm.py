"""Batch normalisation over all ranks' batches, on any device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from instep._engine.collectives.checked import gather_rows
from instep._engine.runtime import group_of, runtime
from instep._torch.autograd import applied, untraced
from instep._torch.stock_ddp import BatchNormBase
from instep._torch.tensors import module_tables

# Stacks one row from each rank. The text says what the row is for.
Gather = Callable[[Tensor, str], Tensor]
_TINY = 1e-12  # keeps the fused kernel's inverse finite for a constant channel


class SyncBatchNorm(BatchNormBase):
    """Like `torch.nn.SyncBatchNorm`, on any device. In training, every rank must run it, if only on an empty batch."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def forward(self, input: Tensor) -> Tensor:
        return normalise(self, input)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: dist.ProcessGroup | None = None) -> nn.Module:
        """Replace every batch norm in `module`. The new layers hold the same parameters and buffers."""
        converted: dict[int, tuple[nn.Module, nn.Module]] = {}

        def convert(old: nn.Module) -> nn.Module:
            if id(old) in converted:
                return converted[id(old)][1]
            new = old
            if isinstance(old, BatchNormBase):
                new = cls(old.num_features, old.eps, old.momentum, old.affine, old.track_running_stats, process_group)
                for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked", "training"):
                    setattr(new, name, getattr(old, name))
            elif isinstance(old, nn.LazyBatchNorm1d | nn.LazyBatchNorm2d | nn.LazyBatchNorm3d):
                raise ValueError("a lazy batch norm has no size yet.\nRun one forward pass before converting it.")
            converted[id(old)] = old, new
            for name, child in list(module_tables(old)[2].items()):
                if child is not None:
                    new.add_module(name, convert(child))
            return new

        return convert(module)


SyncBatchNorm.__module__ = "instep"


def normalise(layer: Any, input: Tensor) -> Tensor:
    """Run the forward pass of instep's layer, or of torch's."""
    if layer.training and dist.is_initialized() and dist.get_world_size(layer.process_group) > 1:
        return _normalise_together(layer, input)
    if layer.training and not torch.compiler.is_compiling() and runtime.state.loop is not None:
        group_of(layer.process_group).check_collective("SyncBatchNorm")  # so that one rank refuses as many do
    return BatchNormBase.forward(layer, input)


@untraced
def _normalise_together(layer: Any, input: Tensor) -> Tensor:
    layer._check_input_dim(input)
    if input.size(1) != layer.num_features:
        raise ValueError(f"expected {layer.num_features} channels in dim 1, but the input is {list(input.shape)}")
    group = group_of(layer.process_group)
    # With its place in the name, ranks that are in different layers of one size are caught.
    name = f"SyncBatchNorm({layer.num_features}) {runtime.layer_name(layer)}".strip()

    def gather(row: Tensor, phase: str) -> Tensor:
        return gather_rows(group, row, f"the {phase} of {name}")

    with torch.autocast(input.device.type, enabled=False):
        input = _dense(input)
        with torch.no_grad():
            counts, mean, variance = _statistics(input, gather)
            _track(layer, counts.sum(), mean, variance)
        inverse_std = (variance + layer.eps).rsqrt()
        return applied(_Normalise, input, layer.weight, layer.bias, mean, inverse_std, counts, layer.eps, gather)


def _dense(tensor: Tensor) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    is_dense = tensor.is_contiguous(memory_format=formats.get(tensor.dim(), torch.contiguous_format))
    return tensor if is_dense else tensor.contiguous()


def _is_fused(input: Tensor) -> bool:
    """Say whether the fused kernels can be used. Only CUDA is sure to have these kernels."""
    return input.is_cuda and input.numel() > 0


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.view(-1, *[1] * (input.dim() - 2))


def _statistics(input: Tensor, gather: Gather) -> tuple[Tensor, Tensor, Tensor]:
    """Give each rank's count, and the whole batch's mean and variance.

    Ranks send means and variances, since sums of squares would cancel when the mean is large.
    """
    channels, wide = input.size(1), torch.promote_types(input.dtype, torch.float32)
    if not input.numel():
        mean = variance = input.new_zeros(channels, dtype=wide)
    elif _is_fused(input):
        mean, inverse_std = torch.batch_norm_stats(input, _TINY)
        variance = (inverse_std.double().pow(-2) - _TINY).clamp(min=0)
    else:
        variance, mean = torch.var_mean(input.to(wide), _other_dims(input), correction=0)
    count = input.new_full((1,), input.numel() // channels, dtype=torch.float64)
    rows = gather(torch.cat([count, mean.double(), variance.double()]), "forward pass")
    counts, means, variances = rows.split([1, channels, channels], dim=1)
    if input.is_cpu and counts.sum() == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {input.size()}")
    shares = counts / counts.sum().clamp(min=1)
    mean = (shares * means).sum(0)
    return counts.flatten(), mean.to(wide), (shares * (variances + (means - mean).square())).sum(0).to(wide)


def _track(layer: Any, count: Tensor, mean: Tensor, variance: Tensor) -> None:
    if not layer.track_running_stats or layer.running_mean is None:
        return
    layer.num_batches_tracked += 1
    momentum = 1 / layer.num_batches_tracked.double() if layer.momentum is None else layer.momentum
    weight = ((count > 0).double() * momentum).to(mean.dtype)
    for running, value in (
        (layer.running_mean, mean),
        (layer.running_var, variance * count / (count - 1).clamp(min=1)),
    ):
        running.data.copy_(running.to(mean.dtype).lerp(value, weight))  # as torch does, bump no version


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, row: Tensor, gather: Gather) -> Tensor:
        context.gather = gather
        return gather(row, "backward pass").sum(0)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return applied(_SumOverRanks, gradient, context.gather), None


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        inverse_std: Tensor,
        counts: Tensor,
        eps: float,
        gather: Gather,
    ) -> Tensor:
        context.save_for_backward(input, weight, mean, inverse_std, counts)
        context.eps, context.gather = eps, gather
        if _is_fused(input):
            return torch.batch_norm_elemt(input, weight, bias, mean, inverse_std, eps)
        scale = inverse_std if weight is None else inverse_std * weight
        output = (input - _by_channel(mean, input)).mul_(_by_channel(scale, input))
        return (output if bias is None else output.add_(_by_channel(bias, input))).to(input.dtype)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_std, counts = context.saved_tensors
        wants_input, wants_weight, wants_bias = context.needs_input_grad[:3]
        dims, total, along = _other_dims(input), counts.sum().clamp(min=1), functools.partial(_by_channel, input=input)
        fused, slope = _is_fused(input) and not torch.is_grad_enabled(), _dense(slope)

        def summed(row: Tensor) -> Tensor:
            return applied(_SumOverRanks, row, context.gather)

        if torch.is_grad_enabled():
            # Under create_graph the statistics must be functions of the input again.
            mean = summed(input.to(mean.dtype).sum(dims)) / total
            inverse_std = (summed((input - along(mean)).square().sum(dims)) / total + context.eps).rsqrt()
        if fused:
            sums = torch.batch_norm_backward_reduce(slope, input, mean, inverse_std, weight, True, False, False)
            of_slope, of_product = sums[:2]
        else:
            centred, slope = input - along(mean), slope.to(mean.dtype)
            of_slope, of_product = slope.sum(dims), (slope * centred).sum(dims)
        for_input = None
        if wants_input:
            all_slope, all_product = summed(torch.stack([of_slope, of_product]))
            gain = None if weight is None else weight.to(mean.dtype)
            if fused:
                for_input = torch.batch_norm_backward_elemt(
                    slope, input, mean, inverse_std, gain, all_slope, all_product, counts.int()
                )
            else:
                through_statistics = along(all_slope / total) + centred * along(inverse_std**2 * all_product / total)
                for_input = (slope - through_statistics) * along(inverse_std if gain is None else inverse_std * gain)
        return (
            for_input,
            of_product * inverse_std if wants_weight else None,
            of_slope if wants_bias else None,
            *[None] * 5,
        )
