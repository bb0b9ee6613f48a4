"""Lays several tensors side by side in one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from operator import is_not, itemgetter
from typing import Any

import torch
from torch import Tensor

from instep._torch.tensors import joined
from instep._utils.device_events import DeviceEvent

_JOINED_FROM = 8  # on the CPU, one `cat` of so many tensors takes half the time of their copies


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
    sizes = list(map(torch.Size.numel, shapes))
    return list(map(Tensor.view, flat[: sum(sizes)].split_with_sizes(sizes), shapes))


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Do as `itemgetter`, but always to a sequence."""
    return itemgetter(*indices) if indices[1:] else lambda items: [items[index] for index in indices]


class Pack:
    """Places for tensors of given shapes at the start of `memory`, with those of one shape together."""

    def __init__(self, memory: Tensor, shapes: Sequence[torch.Size]) -> None:
        alike: dict[torch.Size, list[int]] = {}
        for index, shape in enumerate(shapes):
            alike.setdefault(shape, []).append(index)
        self.flat = memory[: sum(shape.numel() for shape in shapes)]
        blocks = views(self.flat, [torch.Size((len(indices), *shape)) for shape, indices in alike.items()])
        places: dict[int, Tensor] = {}
        self._joined, copied = [], []
        for block, indices in zip(blocks, alike.values(), strict=True):
            places.update(zip(indices, block.unbind(), strict=True))
            if block.is_cpu and len(indices) >= _JOINED_FROM and block.dim() > 1 and block.numel():
                self._joined.append((picker(indices), block.flatten(0, 1)))
            else:
                copied += indices
        self.places = [places[index] for index in range(len(shapes))]
        self._pick_copied = picker(copied)

    @classmethod
    def new(cls, shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device) -> Pack:
        return cls(torch.empty(sum(shape.numel() for shape in shapes), dtype=dtype, device=device), shapes)

    def places_in(self, flat: Tensor) -> list[Tensor]:
        """Give the same places in a copy of `flat`."""
        return Pack(flat, [place.shape for place in self.places]).places

    def load(self, tensors: Sequence[Tensor | None]) -> None:
        """Copy the tensors in. None stands for zeros."""
        if not all_present(tensors):
            self.flat.zero_()
            copy_present(self.places, tensors)
            return
        for pick, block in self._joined:
            torch.cat(pick(tensors), out=block)  # type: ignore[arg-type]
        copy_present(self._pick_copied(self.places), self._pick_copied(tensors))

    def store(self, tensors: Sequence[Tensor | None]) -> None:
        copy_present(tensors, self.places)


def all_present(tensors: Sequence[Tensor | None]) -> bool:
    return all(map(is_not, tensors, repeat(None)))


def copy_present(targets: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> None:
    """A pair that has a None is left out."""
    if not all_present([*targets, *sources]):
        pick = picker([index for index, pair in enumerate(zip(targets, sources, strict=True)) if all_present(pair)])
        targets, sources = pick(targets), pick(sources)
    if targets:
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]


def end_to_end(
    tensors: Sequence[Tensor | None], shapes: Sequence[torch.Size], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Make a copy in new memory, with zeros for None."""
    if all_present(tensors):
        flat = joined(tensors)
        return flat.to(dtype, copy=True) if flat.dtype != dtype or len(tensors) == 1 else flat
    flat = torch.zeros(sum(shape.numel() for shape in shapes), dtype=dtype, device=device)
    copy_present(views(flat, shapes), tensors)
    return flat


def current_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.accelerator.current_stream(device.index)


def give_back(memory: Tensor, maker: torch.Stream | None) -> None:
    """Call this after the last use of memory. The stream that made it may hand it out as soon as it is freed."""
    if maker is not None and maker != torch.accelerator.current_stream(maker.device_index):
        DeviceEvent(memory.device).hold_up(maker)


def is_plain(tensor: Tensor) -> bool:
    """Say whether the tensor's memory holds just its values, in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def plain(tensor: Tensor) -> Tensor:
    return tensor if is_plain(tensor) else tensor.resolve_conj().resolve_neg().contiguous()


def as_real(flat: Tensor) -> Tensor:
    return flat.view(flat.dtype.to_real()) if flat.is_complex() else flat


def as_bytes(tensor: Tensor) -> Tensor:
    """The values in their logical order: a view where that is possible, or else a copy."""
    # One element counts as contiguous with any stride, but cannot be reinterpreted with it.
    return plain(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def to_bytes(tensor: Tensor) -> bytes:
    return as_bytes(tensor).numpy().tobytes()


def stacked(data: bytes, like: Tensor) -> Tensor:
    """CPU tensors of one shape and dtype, from their joined bytes."""
    return torch.frombuffer(bytearray(data), dtype=like.dtype).view(-1, *like.shape)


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
