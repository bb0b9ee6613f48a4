"""Gathers what is no tensor of one shape, such as generated text. Nothing travels as a pickle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from instep._engine.collectives.checked import gather_lists
from instep._engine.runtime import group_of
from instep._torch.autograd import untraced
from instep._utils.errors import ArgumentTypeError


@untraced
def gather_objects(items: Sequence[Any], *, process_group: dist.ProcessGroup | None = None) -> list[Any]:
    """Join all ranks' lists, in the order of the ranks. Collective.

    An item is a number, a string, a tensor of any shape, or a list, tuple or dict of them. Tensors come to the CPU.
    """
    if not isinstance(items, list | tuple):
        raise ArgumentTypeError(f"instep.gather_objects got a {type(items).__name__}.\nPass a list, such as [value].")
    return gather_lists(group_of(process_group), items, "instep.gather_objects")
