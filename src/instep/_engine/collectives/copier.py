"""Copies any nest of tensors and plain values from one rank to others, in place where they have such a nest."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from instep._tensors import nests, packing
from instep._transport.connect import Transport

_BYTES_AT_A_TIME = 16 << 20
_STAYS = "\0this value stays on its rank"


class Route(NamedTuple):
    """Says between which ranks a nest travels."""

    is_source: bool
    carry: Callable[[Sequence[Tensor]], None]  # overwrites the tensors with the source's
    devices: Sequence[torch.device] = ()  # a tensor on one of these goes to the same of the target's, else to the CPU


def to_all(transport: Transport, source: int, devices: Sequence[torch.device] = ()) -> Route:
    return Route(transport.control.rank == source, functools.partial(transport.data.broadcast, source=source), devices)


def between(transport: Transport, source: int, target: int) -> Route:
    """Give a route that only these two ranks take. One of them is the first rank."""
    return Route(transport.control.rank == source, functools.partial(transport.data.send, source=source, target=target))


def is_dense(value: object) -> bool:
    is_plain = isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter)
    return is_plain and isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


class Parcel:
    """Sends a nest in two parts, so that the targets can check its outline before any of their tensors changes.

    In the outline, each dense tensor is a meta tensor. The nest may hold whatever `weights_only` allows.
    """

    def __init__(self, route: Route, nest: Any = None) -> None:
        self._route, self._nest = route, nest
        self._tensors: list[Tensor] = []  # on the source
        saved = io.BytesIO()
        if route.is_source:
            torch.save(self._take_apart(nest), saved)
        route.carry([length := torch.tensor(saved.tell(), device="cpu")])
        route.carry([data := torch.frombuffer(bytearray(saved.getvalue().ljust(int(length))), dtype=torch.uint8)])
        sent = io.BytesIO(packing.to_bytes(data))
        self.outline, self._blanks, self._places = torch.load(sent, weights_only=True, mmap=False)

    def _take_apart(self, nest: Any) -> tuple[Any, list[Tensor], list[int | None]]:
        blanks: dict[object, Tensor] = {}  # tied tensors share one, and so travel once

        def blank_for(value: Any) -> Any:
            if not is_dense(value) or value.is_meta:
                return value.cpu() if type(value) is Tensor and not value.is_meta else value
            if (key := memory_of(value)) not in blanks:
                blank = torch.empty_like(value, device="meta").requires_grad_(value.requires_grad)
                blanks[key] = nn.Parameter(blank, value.requires_grad) if isinstance(value, nn.Parameter) else blank
                self._tensors.append(value.detach())
            return blanks[key]

        outline, devices = nests.mapped(blank_for, nest), list(self._route.devices)
        places = [devices.index(tensor.device) if tensor.device in devices else None for tensor in self._tensors]
        return outline, list(blanks.values()), places

    def deliver(self, into: Any = None) -> Any:
        """Give the nest. A tensor of `into` that has the right place, shape and dtype is overwritten, and is in it."""
        ways = [torch.device("cpu") if place is None else self._route.devices[place] for place in self._places]
        if self._route.is_source:
            self._carry(self._tensors, ways)
            return self._nest
        way_of, taken = dict(zip(map(id, self._blanks), ways, strict=True)), set()
        targets: dict[int, Tensor] = {}

        def target_for(blank: Any, own: Any) -> Any:
            if id(blank) not in way_of:
                return blank.to(own.device) if type(blank) is Tensor and isinstance(own, Tensor) else blank
            if id(blank) not in targets:
                if not _fits(own, blank) or memory_of(own) in taken:
                    own = torch.empty_like(blank, device=way_of[id(blank)]).requires_grad_(blank.requires_grad)
                    own = nn.Parameter(own, blank.requires_grad) if isinstance(blank, nn.Parameter) else own
                taken.add(memory_of(own))
                targets[id(blank)] = own
            return targets[id(blank)]

        nest = nests.paired(target_for, self.outline, into)
        self._carry([targets[id(blank)].detach() for blank in self._blanks], ways)
        return nest

    def _carry(self, tensors: list[Tensor], ways: list[torch.device]) -> None:
        """A tensor that is not on the device by which it travels takes a copy there, a few at a time."""
        for run in packing.runs(enumerate(tensor.nbytes for tensor in tensors), _BYTES_AT_A_TIME):
            travelling = [tensors[index].to(ways[index]) for index in run]
            self._route.carry(travelling)
            for index, tensor in zip(run, travelling, strict=True):
                if tensor is not tensors[index] and not self._route.is_source:
                    tensors[index].copy_(tensor)


def memory_of(tensor: Tensor) -> object:
    return tensor.device, tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype


def _fits(own: Any, blank: Tensor) -> bool:
    is_writable = is_dense(own) and not own.is_meta and not own.is_inference() and 0 not in own.stride()
    return is_writable and (own.shape, own.dtype) == (blank.shape, blank.dtype)


def equalise(route: Route, nest: Any) -> Any:
    """Give each rank's nest with the source's values. What is no plain value or tensor stays each rank's own."""
    shared = Parcel(route, nests.mapped(_if_plain, nest)).deliver(into=nest)
    return nests.paired(lambda value, own: own if isinstance(value, str) and value == _STAYS else value, shared, nest)


def _if_plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    is_tensor = is_dense(value) or (type(value) is Tensor and value.is_sparse)
    return value if is_tensor or type(value) in (bool, int, float, str, type(None)) else _STAYS
