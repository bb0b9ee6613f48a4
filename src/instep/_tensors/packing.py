"""Copies many tensors into one flat tensor and back, so that one collective can carry them all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from operator import is_not, itemgetter
from typing import Any

import torch
from torch import Tensor

from instep._torch.device_events import DeviceEvent
from instep._torch.tensors import flatten_dense, foreach_copy

_MIN_TENSORS_FOR_CAT = 8  # on the CPU, one `cat` of so many tensors takes half the time of their copies


def chunk_by_size(sizes: Iterable[tuple[int, int]], limit: int) -> Iterator[list[int]]:
    """Group (index, size) pairs, in order, into lists of indices of total size at most `limit`, or of one item."""
    chunk: list[int] = []
    total = 0
    for index, size in sizes:
        if chunk and total + size > limit:
            yield chunk
            chunk, total = [], 0
        chunk.append(index)
        total += size
    if chunk:
        yield chunk


def split_into_views(flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Split the start of a flat tensor into consecutive views of these shapes."""
    sizes = list(map(torch.Size.numel, shapes))
    return list(map(Tensor.view, flat[: sum(sizes)].split_with_sizes(sizes), shapes))


def sequence_getter(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return an `itemgetter` for these indices that returns a sequence even for one index or none."""
    return itemgetter(*indices) if indices[1:] else lambda items: [items[index] for index in indices]


class TensorPack:
    """A flat tensor at the start of `memory`, with a view for each of the given shapes. Equal shapes lie together."""

    def __init__(self, memory: Tensor, shapes: Sequence[torch.Size]) -> None:
        by_shape: dict[torch.Size, list[int]] = {}
        for index, shape in enumerate(shapes):
            by_shape.setdefault(shape, []).append(index)
        self.flat = memory[: sum(shape.numel() for shape in shapes)]
        blocks = split_into_views(
            self.flat, [torch.Size((len(indices), *shape)) for shape, indices in by_shape.items()]
        )
        by_index: dict[int, Tensor] = {}
        self._cat_blocks = []  # the blocks that are filled by one `cat`, each with the getter of its tensors
        copied = []
        for block, indices in zip(blocks, by_shape.values(), strict=True):
            by_index.update(zip(indices, block.unbind(), strict=True))
            if block.is_cpu and len(indices) >= _MIN_TENSORS_FOR_CAT and block.dim() > 1 and block.numel():
                self._cat_blocks.append((sequence_getter(indices), block.flatten(0, 1)))
            else:
                copied += indices
        self.views = [by_index[index] for index in range(len(shapes))]
        self._pick_copied = sequence_getter(copied)

    @classmethod
    def new(cls, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> TensorPack:
        return cls(torch.empty(sum(shape.numel() for shape in shapes), dtype=dtype, device=device), shapes)

    def views_of(self, flat: Tensor) -> list[Tensor]:
        """Return the matching views of another flat tensor, such as a clone of this pack's."""
        return TensorPack(flat, [view.shape for view in self.views]).views

    def copy_from(self, tensors: Sequence[Tensor | None]) -> None:
        """Copy the tensors in. None stands for zeros."""
        if not all_present(tensors):
            self.flat.zero_()
            copy_present(self.views, tensors)
            return
        for pick, block in self._cat_blocks:
            torch.cat(pick(tensors), out=block)  # type: ignore[arg-type]
        copy_present(self._pick_copied(self.views), self._pick_copied(tensors))

    def copy_to(self, tensors: Sequence[Tensor | None]) -> None:
        """Copy the values out into these tensors, and skip each None."""
        copy_present(tensors, self.views)


def all_present(tensors: Sequence[Tensor | None]) -> bool:
    return all(map(is_not, tensors, repeat(None)))


def copy_present(targets: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> None:
    """Copy each source into its target, and skip the pairs that have a None."""
    if not all_present([*targets, *sources]):
        pick = sequence_getter(
            [index for index, pair in enumerate(zip(targets, sources, strict=True)) if all_present(pair)]
        )
        targets, sources = pick(targets), pick(sources)
    if targets:
        foreach_copy(targets, sources)


def flat_copy(
    tensors: Sequence[Tensor | None], shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Concatenate the flattened tensors in new memory, with zeros for each None."""
    if all_present(tensors):
        flat = flatten_dense(tensors)
        return flat.to(dtype, copy=True) if flat.dtype != dtype or len(tensors) == 1 else flat
    flat = torch.zeros(sum(shape.numel() for shape in shapes), dtype=dtype, device=device)
    copy_present(split_into_views(flat, shapes), tensors)
    return flat


def current_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.accelerator.current_stream(device.index)


def release_to_stream(memory: Tensor, owner: torch.Stream | None) -> None:
    """Make `owner`, the stream that allocated a tensor, wait for the current stream. Call this after the last use.

    The caching allocator may reuse the memory on that stream as soon as the tensor is freed.
    """
    if owner is not None and owner != torch.accelerator.current_stream(owner.device_index):
        DeviceEvent(memory.device).make_stream_wait(owner)


def _is_materialised(tensor: Tensor) -> bool:
    """Return whether the tensor's memory holds exactly its values, in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def materialised(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy if it is not contiguous, or is conjugated or negated lazily."""
    return tensor if _is_materialised(tensor) else tensor.resolve_conj().resolve_neg().contiguous()


def as_real(flat: Tensor) -> Tensor:
    """View a flat complex tensor as twice as many real numbers. A real tensor is returned as it is."""
    return flat.view(flat.dtype.to_real()) if flat.is_complex() else flat


def as_bytes(tensor: Tensor) -> Tensor:
    """Return the values as a flat tensor of bytes, in their logical order: a view if possible, or else a copy."""
    # One element counts as contiguous with any stride, but cannot be reinterpreted with it.
    return materialised(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def to_bytes(tensor: Tensor) -> bytes:
    return as_bytes(tensor).numpy().tobytes()


def stack_from_bytes(data: bytes, like: Tensor) -> Tensor:
    """Rebuild CPU tensors like `like` from their concatenated bytes, stacked along a new first dimension."""
    return torch.frombuffer(bytearray(data), dtype=like.dtype).view(-1, *like.shape)


def _write_bytes(tensor: Tensor, data: Tensor) -> None:
    """Overwrite a tensor of any strides with bytes from `as_bytes`."""
    if _is_materialised(tensor):
        as_bytes(tensor).copy_(data)
        return
    values = data.clone().view(tensor.dtype).view(tensor.shape)  # the clone is aligned
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.size(dim):  # expanded: copy_ refuses to write one address twice
            tensor, values = tensor.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    tensor.copy_(values)


def group_for_broadcast(tensors: Sequence[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Group the non-empty tensors by type of device, into lists of at most `limit` bytes, or of one tensor.

    The device's index plays no role, since the ranks may number their devices differently.
    """
    for device_type in sorted({tensor.device.type for tensor in tensors}):
        sizes = ((i, t.nbytes) for i, t in enumerate(tensors) if t.device.type == device_type and t.numel())
        for chunk in chunk_by_size(sizes, limit):
            yield [tensors[index] for index in chunk]


def pack_bytes(tensors: Sequence[Tensor], filled: bool) -> Tensor:
    """Return one tensor of bytes for a broadcast of these tensors. It need hold their values only if `filled`.

    For a single contiguous tensor, this is a view of its own memory.
    """
    first = tensors[0]
    if len(tensors) == 1 and (filled or _is_materialised(first)):
        return as_bytes(first)
    if filled:
        return torch.cat([as_bytes(tensor).to(first.device) for tensor in tensors])
    return torch.empty(sum(tensor.nbytes for tensor in tensors), dtype=torch.uint8, device=first.device)


def unpack_bytes(tensors: Sequence[Tensor], data: Tensor) -> None:
    """Copy the received result of `pack_bytes` into the tensors, unless it is their own memory."""
    if len(tensors) > 1 or not _is_materialised(tensors[0]):
        for tensor, own_bytes in zip(tensors, data.split([tensor.nbytes for tensor in tensors]), strict=True):
            _write_bytes(tensor, own_bytes)
