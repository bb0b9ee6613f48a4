"""Copies a pytree from one rank to others, into the receivers' own tensors where those fit."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from instep._tensors import packing
from instep._tensors.dense import is_dense, memory_key
from instep._tensors.pytree import tree_map, tree_map_with
from instep._tensors.serialization import SCALAR_TYPES
from instep._transport.connect import Transport

_BYTES_AT_A_TIME = 16 << 20
_NOT_SENT = "\0this value stays on its rank"


class Route(NamedTuple):
    """The ranks between which a tree is copied."""

    is_source: bool
    copy: Callable[[Sequence[Tensor]], None]  # overwrites the tensors with the source's
    # A tensor on one of these is sent to the receiver's device with the same index here. Others go through the CPU.
    devices: Sequence[torch.device] = ()


def to_all(transport: Transport, source: int, devices: Sequence[torch.device] = ()) -> Route:
    return Route(transport.control.rank == source, functools.partial(transport.data.broadcast, source=source), devices)


def between(transport: Transport, source: int, target: int) -> Route:
    """Return a route that only these two ranks take. One of them must be rank 0."""
    return Route(transport.control.rank == source, functools.partial(transport.data.send, source=source, target=target))


class TreeTransfer:
    """Sends a tree in two steps, so that the receivers can check its layout before any of their tensors changes.

    The constructor sends `meta_tree`, which has a meta tensor in place of each dense one, and `deliver` sends the
    tensors' data. The tree must be plain, as `serialization.weights_only` makes it, since `torch.load` opens it.
    """

    def __init__(self, route: Route, tree: Any = None) -> None:
        self._route, self._tree = route, tree
        self._source_tensors: list[Tensor] = []
        saved = io.BytesIO()
        if route.is_source:
            torch.save(self._set_tensors_aside(tree), saved)
        length = torch.tensor(saved.tell(), device="cpu")
        route.copy([length])
        data = torch.frombuffer(bytearray(saved.getvalue().ljust(int(length))), dtype=torch.uint8)
        route.copy([data])
        received = io.BytesIO(packing.to_bytes(data))
        self.meta_tree, self._metas, self._device_indices = torch.load(received, weights_only=True, mmap=False)

    def _set_tensors_aside(self, tree: Any) -> tuple[Any, list[Tensor], list[int | None]]:
        """Return the meta tree, its meta tensors, and for each of those its device's index in the route."""
        metas: dict[object, Tensor] = {}  # tied tensors share one, and so are sent once

        def to_meta(value: Any) -> Any:
            if not is_dense(value) or value.is_meta:
                return value.cpu() if type(value) is Tensor and not value.is_meta else value
            if (key := memory_key(value)) not in metas:
                metas[key] = _empty_like(value, torch.device("meta"))
                self._source_tensors.append(value.detach())
            return metas[key]

        meta_tree, devices = tree_map(to_meta, tree), list(self._route.devices)
        indices = [devices.index(each.device) if each.device in devices else None for each in self._source_tensors]
        return meta_tree, list(metas.values()), indices

    def deliver(self, into: Any = None, after_chunk: Callable[[], None] = lambda: None) -> Any:
        """Send the tensors' data, and return the tree.

        Where the tree `into` has a tensor of the right shape and dtype, that tensor is overwritten and returned.
        The source calls `after_chunk` whenever it has sent a few tensors.
        """
        devices = [
            torch.device("cpu") if index is None else self._route.devices[index] for index in self._device_indices
        ]
        if self._route.is_source:
            self._copy_data(self._source_tensors, devices, after_chunk)
            return self._tree
        device_of = dict(zip(map(id, self._metas), devices, strict=True))
        targets: dict[int, Tensor] = {}  # by the ids of their meta tensors
        used_memory = set()

        def target_for(leaf: Any, own: Any) -> Any:
            if id(leaf) not in device_of:  # it has arrived whole, as a sparse tensor does
                return leaf.to(own.device) if type(leaf) is Tensor and isinstance(own, Tensor) else leaf
            if id(leaf) not in targets:
                is_usable = _can_receive(own, leaf) and memory_key(own) not in used_memory
                targets[id(leaf)] = own if is_usable else _empty_like(leaf, device_of[id(leaf)])
                used_memory.add(memory_key(targets[id(leaf)]))
            return targets[id(leaf)]

        tree = tree_map_with(target_for, self.meta_tree, into)
        self._copy_data([targets[id(meta)].detach() for meta in self._metas], devices, lambda: None)
        return tree

    def _copy_data(self, tensors: list[Tensor], devices: list[torch.device], after_chunk: Callable[[], None]) -> None:
        """Copy each tensor by way of its entry in `devices`. Those that are elsewhere are staged, a few at a time."""
        for indices in packing.chunk_by_size(enumerate(tensor.nbytes for tensor in tensors), _BYTES_AT_A_TIME):
            staged = [tensors[index].to(devices[index]) for index in indices]
            self._route.copy(staged)
            for index, tensor in zip(indices, staged, strict=True):
                if tensor is not tensors[index] and not self._route.is_source:
                    tensors[index].copy_(tensor)
            after_chunk()


def _empty_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `torch.empty_like`, but keep `requires_grad`, and make a parameter of a parameter."""
    empty = torch.empty_like(tensor, device=device).requires_grad_(tensor.requires_grad)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _can_receive(own: Any, meta: Tensor) -> bool:
    is_writable = is_dense(own) and not own.is_meta and not own.is_inference() and 0 not in own.stride()
    return is_writable and (own.shape, own.dtype) == (meta.shape, meta.dtype)


def copy_in_place(route: Route, tree: Any) -> Any:
    """Return this rank's tree with the source's tensors, numbers and strings. Any other leaf stays this rank's own."""
    received = TreeTransfer(route, tree_map(_sendable, tree)).deliver(into=tree)
    return tree_map_with(lambda leaf, own: own if isinstance(leaf, str) and leaf == _NOT_SENT else leaf, received, tree)


def _sendable(leaf: Any) -> Any:
    if isinstance(leaf, np.generic):
        return leaf.item()
    is_tensor = is_dense(leaf) or (type(leaf) is Tensor and leaf.is_sparse)
    return leaf if is_tensor or type(leaf) in SCALAR_TYPES else _NOT_SENT
