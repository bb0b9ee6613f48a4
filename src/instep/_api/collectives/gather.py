"""Joins or adds up the ranks' tensors, with the gradients that one process would get."""

from __future__ import annotations

import functools
import json
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from instep._engine.collectives.checked import gather_rows, gather_values
from instep._engine.collectives.differentiable import SumOverRanks, sum_of_gradients
from instep._engine.group import ReplicaGroup
from instep._engine.runtime import group_of, runtime
from instep._tensors.kinds import dtype_name, dtype_named
from instep._torch.autograd import applied, untraced
from instep._utils.errors import ArgumentError, ArgumentTypeError, MismatchError, rank_table
from instep._utils.user_code import user_line

_NO_PART = 0  # what a rank without a part says of its tensor's form


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, stand_in: Tensor | None, group: ReplicaGroup, lengths: list[int]) -> Tensor:
        context.group, context.lengths = group, lengths
        if any(context.needs_input_grad):
            runtime.diagnostics.same_seed.note_shared_loss()
        padded = own.new_zeros((max(lengths), *own.shape[1:]))
        padded[: len(own)] = own
        rows = gather_rows(group, padded, "instep.gather")
        return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        total = sum_of_gradients(gradient, context.group, "instep.gather")
        own = total.split(context.lengths)[context.group.control.rank]
        return own if context.needs_input_grad[0] else None, None, None, None


@untraced
def gather(tensor: Tensor | Sequence[Tensor], *, process_group: dist.ProcessGroup | None = None) -> Tensor:
    """Gather all ranks' tensors, concatenated in the order of the ranks. Collective, and so is its backward pass.

    The first dimension may differ, and be zero. A list counts as its concatenation, and may be empty.
    """
    own = _joined(tensor)
    group = group_of(process_group)
    if group.link is None:
        group.check_collective("instep.gather")
        return own
    form = [list(own.shape[1:]), dtype_name(own.dtype), own.device.type]
    facts = [len(own), _has_graph(own), zlib.crc32(json.dumps(form).encode())]
    lengths, graphs, forms = gather_rows(group, torch.tensor(facts, device="cpu"), "instep.gather").T.tolist()
    if len(set(forms) - {_NO_PART}) > 1:
        own = _in_common_form(group, own, form, lengths, graphs)
    return applied(_Gather, own, _stand_in(group, graphs), group, lengths)


def _stand_in(group: ReplicaGroup, graphs: list[int]) -> Tensor | None:
    """Where only some ranks have a graph, this leaf makes a backward pass come here on all."""
    return group.dummy_leaf if any(graphs) and not all(graphs) else None


def _joined(tensor: object) -> Tensor:
    if isinstance(tensor, list | tuple):
        return torch.cat([_joined(one) for one in tensor]) if tensor else torch.empty(0)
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


def _in_common_form(group: ReplicaGroup, own: Tensor, form: list[Any], lengths: list[int], graphs: list[int]) -> Tensor:
    """A rank that has no rows cannot know their shape, and takes the others'."""
    reports = gather_values(group, [form, user_line()], "instep.gather")
    places = [group.control.global_ranks.index(rank) for rank in reports]
    lengths, graphs = [lengths[place] for place in places], [graphs[place] for place in places]
    forms = [form for form, _ in reports.values()]
    filled = [form for form, length in zip(forms, lengths, strict=True) if length]
    filled = filled or [max(zip(graphs, forms, strict=True), key=lambda pair: (pair[0], len(pair[1][0])))[1]]
    if filled.count(filled[0]) < len(filled):
        rows = {
            rank: [f"{[length, *shape]}, {dtype}, on {device}", line]
            for length, (rank, ((shape, dtype, device), line)) in zip(lengths, reports.items(), strict=True)
        }
        raise MismatchError(
            f"the ranks' tensors cannot be concatenated.\n{rank_table(rows)}\n"
            "Only the first dimension may differ. Pad the others, and use one dtype and one kind of device. "
            "Or use instep.gather_objects."
        )
    shape, dtype, device = filled[0]
    device = own.device if own.device.type == device else device
    return own if len(own) else own.reshape(0, *shape).to(device, dtype_named(dtype))


@untraced
def global_sum(value: Tensor | float, *, process_group: dist.ProcessGroup | None = None) -> Tensor:
    """Compute the sum of all ranks' values, exact for integers. Collective, and so is its backward pass."""
    value = tensor_or_number("value", value)
    is_number = not isinstance(value, Tensor)
    own = value if isinstance(value, Tensor) else torch.tensor(value, dtype=_wide(value), device="cpu")
    group = group_of(process_group)
    form = [list(own.shape), dtype_name(own.dtype), own.device.type, is_number]
    facts = [_has_graph(own), zlib.crc32(json.dumps(form).encode())]
    graphs, forms = gather_rows(group, torch.tensor(facts, device="cpu"), "instep.global_sum").T.tolist()
    if len(set(forms) - {_NO_PART}) > 1:
        own = _like_the_tensors(group, own, form)
    return applied(SumOverRanks, own, _stand_in(group, graphs), group, "instep.global_sum")


def _like_the_tensors(group: ReplicaGroup, own: Tensor, form: list[Any]) -> Tensor:
    """`sum` of nothing is the number 0, where other ranks have a tensor."""
    forms = list(gather_values(group, form, "instep.global_sum").values())
    tensors = [form for form in forms if not form[-1]]
    shape, _, device, _ = (tensors or forms)[0]
    dtype = functools.reduce(torch.promote_types, (dtype_named(form[1]) for form in tensors or forms))
    if not (dtype.is_floating_point or dtype.is_complex) and any(form[1] == "float64" for form in forms):
        dtype = torch.float64
    return own.to(device, dtype).expand(shape) if form[-1] else own.to(dtype)


def _wide(number: float) -> torch.dtype:
    return torch.int64 if isinstance(number, int) else torch.float64


def _has_graph(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad


def tensor_or_number(name: str, value: object) -> Tensor | float:
    if isinstance(value, np.generic | np.ndarray):
        return torch.tensor(value, device="cpu")
    if not isinstance(value, Tensor | int | float):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}.\nPass a tensor or a number.")
    return value
