"""Gathers what is no tensor of one shape, such as generated text. Nothing travels as a pickle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from instep._api import group_of
from instep._base.errors import ArgumentTypeError
from instep._runtime import gather_values
from instep._tensors import outlines
from instep._torch.autograd import untraced


@untraced
def gather_objects(items: Sequence[Any], *, process_group: dist.ProcessGroup | None = None) -> list[Any]:
    """Join all ranks' lists, in the order of the ranks. Collective.

    An item is a number, a string, a tensor of any shape, or a list, tuple or dict of them. Tensors come to the CPU.
    """
    if not isinstance(items, list | tuple):
        raise ArgumentTypeError(f"instep.gather_objects got a {type(items).__name__}.\nPass a list, such as [value].")
    return gathered(items, process_group, "instep.gather_objects")


def gathered(items: Sequence[Any], process_group: dist.ProcessGroup | None, doing: str) -> list[Any]:
    tensors: list[Tensor] = []
    form = outlines.outline(list(items), tensors, doing)
    own = outlines.filled(form, [tensor.detach().cpu() for tensor in tensors])
    everyones = gather_values(group_of(process_group), own, doing)
    return [item for theirs in everyones.values() for item in theirs]
