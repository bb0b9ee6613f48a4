"""`SyncBatchNorm`: batch normalisation over all ranks' batches, on any device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from instep._engine.collectives.checked import gather_stacked
from instep._engine.runtime import group_of, runtime
from instep._torch.autograd import apply_function, disable_compile
from instep._torch.stock_ddp import BatchNormBase
from instep._torch.tensors import module_dicts

# Stacks one row from each rank. The text names the phase, for the header and for errors.
GatherRows = Callable[[Tensor, str], Tensor]
_TINY = 1e-12  # keeps the fused kernel's inverse finite for a constant channel


class SyncBatchNorm(BatchNormBase):
    """BatchNorm over all ranks' batches, with the arguments and `state_dict` keys of torch's, but on any device.

    In training, its forward pass and its backward pass each make one collective call, so every rank must run it. The
    ranks' batches may differ in size, and may be empty. In `eval()` it makes no collective call. It works under stock
    DDP too. Inside a `Batches` that has `parts` it is refused: see [BatchNorm](../how-to/batch-norm.md).

    Examples:
        ```python
        import instep
        import torch

        job = instep.init()
        norm = instep.SyncBatchNorm(1, momentum=1.0).to(job.device)
        norm(torch.full((2, 1), job.rank + 1.0, device=job.device))
        job.print(norm.running_mean.item())  # prints: 1.5
        ```
    """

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
        return sync_batch_norm_forward(self, input)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: dist.ProcessGroup | None = None) -> nn.Module:
        """Replace every batch norm in a module with this class. Not collective.

        Args:
            module: The model, or a single layer.
            process_group: The ranks whose batches are normalised together. By default it is the default group.

        Returns:
            The converted module. The new layers hold the same parameter and buffer objects as the old ones.

        Examples:
            ```python
            import instep
            import torch

            job = instep.init()
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
            model = instep.SyncBatchNorm.convert_sync_batchnorm(model)
            job.print(type(model[1]).__name__)  # prints: SyncBatchNorm
            ```
        """
        converted: dict[int, tuple[nn.Module, nn.Module]] = {}  # by id: the old module, which keeps its id, and the new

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
            for name, child in list(module_dicts(old)[2].items()):
                if child is not None:
                    new.add_module(name, convert(child))
            return new

        return convert(module)


SyncBatchNorm.__module__ = "instep"


def sync_batch_norm_forward(layer: Any, input: Tensor) -> Tensor:
    """Run the forward pass of a SyncBatchNorm layer, which may be instep's or torch's."""
    if layer.training and dist.is_initialized() and dist.get_world_size(layer.process_group) > 1:
        return _normalise_across_ranks(layer, input)
    if layer.training and not torch.compiler.is_compiling() and runtime.state.loop is not None:
        group_of(layer.process_group).check_collective("SyncBatchNorm")  # so that one rank refuses what several would
    return BatchNormBase.forward(layer, input)


@disable_compile
def _normalise_across_ranks(layer: Any, input: Tensor) -> Tensor:
    layer._check_input_dim(input)
    if input.size(1) != layer.num_features:
        raise ValueError(f"expected {layer.num_features} channels in dim 1, but the input is {list(input.shape)}")
    group = group_of(layer.process_group)
    # The name has the layer's path, so ranks that are in different layers of one size are caught.
    name = f"SyncBatchNorm({layer.num_features}) {runtime.layer_name(layer)}".strip()

    def gather(row: Tensor, phase: str) -> Tensor:
        return gather_stacked(group, row, f"the {phase} of {name}")

    with torch.autocast(input.device.type, enabled=False):
        input = _dense(input)
        with torch.no_grad():
            counts, mean, variance = _global_statistics(input, gather)
            _update_running_stats(layer, counts.sum(), mean, variance)
        inverse_std = (variance + layer.eps).rsqrt()
        return apply_function(
            _SyncBatchNormFunction, input, layer.weight, layer.bias, mean, inverse_std, counts, layer.eps, gather
        )


def _dense(tensor: Tensor) -> Tensor:
    """Make a tensor contiguous, unless it is channels-last."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    is_dense = tensor.is_contiguous(memory_format=formats.get(tensor.dim(), torch.contiguous_format))
    return tensor if is_dense else tensor.contiguous()


def _can_fuse(input: Tensor) -> bool:
    """Say whether the fused kernels can be used. Only CUDA is sure to have them."""
    return input.is_cuda and input.numel() > 0


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    """View one value for each channel so that it broadcasts against the input."""
    return values.view(-1, *[1] * (input.dim() - 2))


def _global_statistics(input: Tensor, gather: GatherRows) -> tuple[Tensor, Tensor, Tensor]:
    """Return each rank's count of values in a channel, and the whole batch's mean and variance. Collective.

    Ranks send means and variances, since sums of squares would cancel when the mean is large.
    """
    channels, wide = input.size(1), torch.promote_types(input.dtype, torch.float32)
    if not input.numel():
        mean = variance = input.new_zeros(channels, dtype=wide)
    elif _can_fuse(input):
        mean, inverse_std = torch.batch_norm_stats(input, _TINY)
        variance = (inverse_std.double().pow(-2) - _TINY).clamp(min=0)
    else:
        variance, mean = torch.var_mean(input.to(wide), _other_dims(input), correction=0)
    count = input.new_full((1,), input.numel() // channels, dtype=torch.float64)
    rows = gather(torch.cat([count, mean.double(), variance.double()]), "forward pass")
    counts, means, variances = rows.split([1, channels, channels], dim=1)
    if input.is_cpu and counts.sum() == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {input.size()}")
    fractions = counts / counts.sum().clamp(min=1)
    mean = (fractions * means).sum(0)
    return counts.flatten(), mean.to(wide), (fractions * (variances + (means - mean).square())).sum(0).to(wide)


def _update_running_stats(layer: Any, count: Tensor, mean: Tensor, variance: Tensor) -> None:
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


class _SumChannels(torch.autograd.Function):
    """Sums per-channel values over the ranks during backward. It is differentiable, for `create_graph`."""

    @staticmethod
    def forward(context: Any, row: Tensor, gather: GatherRows) -> Tensor:
        context.gather = gather
        return gather(row, "backward pass").sum(0)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return apply_function(_SumChannels, gradient, context.gather), None


class _SyncBatchNormFunction(torch.autograd.Function):
    """Normalises with the whole batch's statistics. Backward includes the gradient that flows through those."""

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
        gather: GatherRows,
    ) -> Tensor:
        context.save_for_backward(input, weight, mean, inverse_std, counts)
        context.eps, context.gather = eps, gather
        if _can_fuse(input):
            return torch.batch_norm_elemt(input, weight, bias, mean, inverse_std, eps)
        scale = inverse_std if weight is None else inverse_std * weight
        output = (input - _by_channel(mean, input)).mul_(_by_channel(scale, input))
        return (output if bias is None else output.add_(_by_channel(bias, input))).to(input.dtype)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_std, counts = context.saved_tensors
        wants_input, wants_weight, wants_bias = context.needs_input_grad[:3]
        dims, total = _other_dims(input), counts.sum().clamp(min=1)
        by_channel = functools.partial(_by_channel, input=input)
        fused, dy = _can_fuse(input) and not torch.is_grad_enabled(), _dense(dy)

        def summed(row: Tensor) -> Tensor:
            return apply_function(_SumChannels, row, context.gather)

        if torch.is_grad_enabled():
            # Under create_graph the statistics must be functions of the input again.
            mean = summed(input.to(mean.dtype).sum(dims)) / total
            inverse_std = (summed((input - by_channel(mean)).square().sum(dims)) / total + context.eps).rsqrt()
        if fused:
            sums = torch.batch_norm_backward_reduce(dy, input, mean, inverse_std, weight, True, False, False)
            sum_dy, sum_dy_xmu = sums[:2]
        else:
            centred, dy = input - by_channel(mean), dy.to(mean.dtype)
            sum_dy, sum_dy_xmu = dy.sum(dims), (dy * centred).sum(dims)
        grad_input = None
        if wants_input:
            global_dy, global_dy_xmu = summed(torch.stack([sum_dy, sum_dy_xmu]))
            gain = None if weight is None else weight.to(mean.dtype)
            if fused:
                grad_input = torch.batch_norm_backward_elemt(
                    dy, input, mean, inverse_std, gain, global_dy, global_dy_xmu, counts.int()
                )
            else:
                through_mean = by_channel(global_dy / total)
                through_statistics = through_mean + centred * by_channel(inverse_std**2 * global_dy_xmu / total)
                scale = inverse_std if gain is None else inverse_std * gain
                grad_input = (dy - through_statistics) * by_channel(scale)
        return (
            grad_input,
            sum_dy_xmu * inverse_std if wants_weight else None,
            sum_dy if wants_bias else None,
            *[None] * 5,
        )
