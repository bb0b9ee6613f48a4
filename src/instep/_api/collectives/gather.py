"""`gather` and `gather_objects`, which concatenate the ranks' values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from instep._api.collectives.metadata import dummy_input, has_graph, spec_digest, specs_differ
from instep._engine.collectives.checked import gather_lists, gather_pytrees_by_rank, gather_stacked
from instep._engine.collectives.differentiable import sum_of_gradients
from instep._engine.group import ReplicaGroup
from instep._engine.runtime import group_of, runtime
from instep._tensors.kinds import dtype_from_name, dtype_name
from instep._torch.autograd import apply_function, disable_compile
from instep._utils.errors import ArgumentError, ArgumentTypeError, MismatchError, rank_table
from instep._utils.user_code import user_line


class _RowSpec(NamedTuple):
    """What must be equal for two tensors to be concatenated."""

    shape: list[int]  # without the first dimension
    dtype: str
    device_type: str


class _ConcatenateRanks(torch.autograd.Function):
    """An all-gather of tensors with unequal lengths. Backward sums the ranks' gradients, and takes this rank's rows."""

    @staticmethod
    def forward(context: Any, own: Tensor, dummy: Tensor | None, group: ReplicaGroup, lengths: list[int]) -> Tensor:
        context.group, context.lengths = group, lengths
        if any(context.needs_input_grad):
            runtime.diagnostics.same_seed.mark_loss_as_shared()
        padded = own.new_zeros((max(lengths), *own.shape[1:]))
        padded[: len(own)] = own
        rows = gather_stacked(group, padded, "instep.gather")
        return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        total = sum_of_gradients(gradient, context.group, "instep.gather")
        own = total.split(context.lengths)[context.group.control.rank]
        return own if context.needs_input_grad[0] else None, None, None, None


@disable_compile
def gather(tensor: Tensor | Sequence[Tensor], *, process_group: dist.ProcessGroup | None = None) -> Tensor:
    """Concatenate all ranks' tensors, with gradients. Collective, and so is its backward pass.

    This is a differentiable all-gather, for loops with a DataLoader of your own. With `instep.Batches`, use
    `batch.map`. The gradients are those of one process, if the mean of the ranks' losses is that process's loss.

    Args:
        tensor: This rank's rows. The first dimension may differ between the ranks, and may be zero. A list of tensors
            counts as its concatenation, and may be empty.
        process_group: The ranks that take part. By default it is the default group.

    Returns:
        All ranks' rows, in rank order.

    Raises:
        MismatchError: The tensors differ in another dimension, in dtype, or in their kind of device.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init()
        rows = torch.full((job.rank + 1,), job.rank, device=job.device)
        job.print(instep.gather(rows).tolist())  # prints: [0, 1, 1]
        ```
    """
    own = _concatenated(tensor)
    group = group_of(process_group)
    if group.link is None:
        group.check_collective("instep.gather")
        return own
    spec = _RowSpec(list(own.shape[1:]), dtype_name(own.dtype), own.device.type)
    metadata = torch.tensor([len(own), has_graph(own), spec_digest(spec)], device="cpu")
    lengths, have_graphs, digests = gather_stacked(group, metadata, "instep.gather").T.tolist()
    if specs_differ(digests):
        common = _agree_on_spec(group, spec, lengths, have_graphs)
        if not len(own):  # a rank that has no rows cannot know their shape, and takes the others'
            device = own.device if own.device.type == common.device_type else common.device_type
            own = own.reshape(0, *common.shape).to(device, dtype_from_name(common.dtype))
    return apply_function(_ConcatenateRanks, own, dummy_input(group, have_graphs), group, lengths)


def _concatenated(tensor: object) -> Tensor:
    if isinstance(tensor, list | tuple):
        return torch.cat([_concatenated(each) for each in tensor]) if tensor else torch.empty(0)
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(
            f"instep.gather got a {type(tensor).__name__}.\nPass tensors, or use instep.gather_objects."
        )
    if tensor.dim() == 0 or tensor.layout != torch.strided:
        raise ArgumentError(
            "instep.gather joins dense tensors along their first dimension.\nPass tensor[None] for a scalar, "
            "or tensor.to_dense()."
        )
    return tensor


def _agree_on_spec(group: ReplicaGroup, own: _RowSpec, lengths: list[int], have_graphs: list[int]) -> _RowSpec:
    """Return the spec of the ranks that have rows, and raise if theirs differ. Collective."""
    reports = gather_pytrees_by_rank(group, [list(own), user_line()], "instep.gather")
    index_of = group.control.global_ranks.index
    specs = {rank: _RowSpec(*spec) for rank, (spec, _) in reports.items()}
    with_rows = [spec for rank, spec in specs.items() if lengths[index_of(rank)]]
    if not with_rows:
        return specs[max(specs, key=lambda rank: (have_graphs[index_of(rank)], len(specs[rank].shape)))]
    if any(spec != with_rows[0] for spec in with_rows):
        rows = {
            rank: [f"{[lengths[index_of(rank)], *shape]}, {dtype}, on {device_type}", line]
            for rank, ((shape, dtype, device_type), line) in reports.items()
        }
        raise MismatchError(
            f"the ranks' tensors cannot be concatenated.\n{rank_table(rows)}\n"
            "Only the first dimension may differ. Pad the others, and use one dtype and one kind of device. "
            "Or use instep.gather_objects."
        )
    return with_rows[0]


@disable_compile
def gather_objects(items: Sequence[Any], *, process_group: dist.ProcessGroup | None = None) -> list[Any]:
    """Concatenate all ranks' lists of Python values. Collective.

    The items are sent as JSON and never as a pickle, so this suits predictions, and is too slow for weights.

    Args:
        items: This rank's list. An item is a number, a string, bytes, a tensor or an array of any shape, or a list,
            tuple, set, dict or dataclass of them.
        process_group: The ranks that take part. By default it is the default group.

    Returns:
        All ranks' items, in rank order. Tensors arrive on the CPU, without gradients.

    Examples:
        ```python
        import instep

        job = instep.init()
        job.print(instep.gather_objects([{"id": job.rank}]))  # prints: [{'id': 0}, {'id': 1}]
        ```
    """
    if not isinstance(items, list | tuple):
        raise ArgumentTypeError(f"instep.gather_objects got a {type(items).__name__}.\nPass a list, such as [value].")
    return gather_lists(group_of(process_group), items, "instep.gather_objects")
