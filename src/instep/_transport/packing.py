"""Lays several tensors side by side in one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor


def runs(sizes: Iterable[tuple[int, int]], limit: int) -> Iterator[list[int]]:
    """Cut (index, size) pairs into runs of indices that hold at most `limit`, or one big item."""
    run: list[int] = []
    total = 0
    for index, size in sizes:
        if run and total + size > limit:
            yield run
            run, total = [], 0
        run.append(index)
        total += size
    if run:
        yield run


def views(flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    sizes = [shape.numel() for shape in shapes]
    pieces = flat[: sum(sizes)].split_with_sizes(sizes)
    return [piece if len(shape) == 1 else piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds just its values, in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def plain(tensor: Tensor) -> Tensor:
    return tensor if is_plain(tensor) else tensor.resolve_conj().resolve_neg().contiguous()


def as_real(flat: Tensor) -> Tensor:
    return flat.view(flat.dtype.to_real()) if flat.is_complex() else flat


def as_bytes(tensor: Tensor) -> Tensor:
    """The values in their logical order: a view where that is possible, or else a copy."""
    # One element counts as contiguous with any stride, but cannot be reinterpreted with it.
    return plain(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def write_bytes(tensor: Tensor, data: Tensor) -> None:
    if is_plain(tensor):
        as_bytes(tensor).copy_(data)
        return
    values = data.clone().view(tensor.dtype).view(tensor.shape)  # the clone is aligned
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.size(dim):  # expanded: copy_ refuses to write one place twice
            tensor, values = tensor.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    tensor.copy_(values)


def broadcast_packs(tensors: Sequence[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Runs of tensors on one kind of device. Ranks may number their devices differently."""
    for kind in sorted({tensor.device.type for tensor in tensors}):
        sizes = ((i, t.nbytes) for i, t in enumerate(tensors) if t.device.type == kind and t.numel())
        for run in runs(sizes, limit):
            yield [tensors[index] for index in run]


def pack_bytes(tensors: Sequence[Tensor], filled: bool) -> Tensor:
    """One tensor of bytes for a pack, which is the pack's own memory if it can be."""
    first = tensors[0]
    if len(tensors) == 1 and (filled or is_plain(first)):
        return as_bytes(first)
    if filled:
        return torch.cat([as_bytes(tensor).to(first.device) for tensor in tensors])
    return torch.empty(sum(tensor.nbytes for tensor in tensors), dtype=torch.uint8, device=first.device)


def unpack_bytes(tensors: Sequence[Tensor], data: Tensor) -> None:
    if len(tensors) > 1 or not is_plain(tensors[0]):
        for tensor, part in zip(tensors, data.split([tensor.nbytes for tensor in tensors]), strict=True):
            write_bytes(tensor, part)
