"""Private facts about tensors and modules."""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, gt
from typing import Any

import torch
from torch import Tensor, nn

from instep._torch.graphs import compiler_captures_graphs
from instep._utils.user_code import outward

# A module's own tables. The public iterators are ten times slower, and hide ties and empty places.
module_tables: Callable[[nn.Module], tuple[Any, Any, Any]] = attrgetter("_parameters", "_buffers", "_modules")


_gradient, _version, _attributes = attrgetter("grad"), attrgetter("_version"), attrgetter("__dict__")
_handle, _device = attrgetter("_cdata"), attrgetter("device")


def gradients(parameters: Sequence[Tensor | None]) -> list[Tensor | None]:
    try:
        return list(map(_gradient, parameters))  # this is a third quicker than the line below
    except AttributeError:
        return [None if parameter is None else parameter.grad for parameter in parameters]


def set_gradients(parameters: Iterable[Tensor], values: Iterable[Tensor | None]) -> None:
    """Do so without a loop in Python."""
    collections.deque(map(setattr, parameters, itertools.repeat("grad"), values), maxlen=0)


def versions(tensors: Sequence[Tensor | None]) -> list[object]:
    """Each counts the in-place writes to a tensor and its views, and so shows a change without reading values."""
    try:
        return list(map(_version, tensors))
    except (AttributeError, RuntimeError):  # one made in inference mode has no count, and so always seems written
        return [None if one is None else object() if one.is_inference() else one._version for one in tensors]


def version_of(tensor: Tensor) -> int:
    """Give the count of a tensor's in-place writes, or 0 if it was made in inference mode and so has none."""
    return 0 if tensor.is_inference() else tensor._version


def identities(tensors: Sequence[Tensor | None]) -> list[object]:
    """Give, for each tensor, an object that no other tensor will ever have, and that does not keep it alive.

    An `id` is given out again once its tensor is freed, and `swap_tensors` refuses a weakly held tensor.
    """
    try:
        return list(map(_attributes, tensors))
    except AttributeError:
        return [None if tensor is None else vars(tensor) for tensor in tensors]


def transient_buffer_names(module: nn.Module) -> set[str]:
    """Buffers that `state_dict` leaves out. No public call lists them."""
    return getattr(module, "_non_persistent_buffers_set", set())


def is_held_by_torch(tensor: Tensor) -> bool:
    """Say whether a graph or a view refers to the tensor, beside its one Python object."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


def owns_memory_alone(gradient: Tensor) -> bool:
    """Say whether a gradient's memory is plain, and no view, array, graph or other process can see it."""
    if gradient.requires_grad or gradient._use_count() > 2:  # type: ignore[attr-defined]  # its parameter, and Python
        return False
    storage = gradient.untyped_storage()
    if torch._C._storage_Use_Count(storage._cdata) > 2:  # the tensor, and the line above
        return False
    is_special = gradient.is_cpu and (storage.is_shared() or gradient.is_pinned())  # a device's always counts as shared
    return storage.resizable() and not is_special and storage.nbytes() == gradient.nbytes


def are_in_borrowed_memory(gradients: Sequence[Tensor]) -> list[bool]:
    """Say of each whether another tensor shares its memory, or the CUDA graphs of `torch.compile` may have lent it."""
    if compiler_captures_graphs(map(_device, gradients)):
        return [True] * len(gradients)  # they keep no reference, so a count would not show it
    try:
        storages = list(map(Tensor.untyped_storage, gradients))
    except NotImplementedError:  # a sparse one has no storage
        return [each.layout == torch.strided and are_in_borrowed_memory([each])[0] for each in gradients]
    counts = map(torch._C._storage_Use_Count, map(_handle, storages))
    return list(map(gt, counts, itertools.repeat(2)))  # the tensor, and the list above


def joined(tensors: Sequence[Tensor | None]) -> Tensor:
    """End to end, with one kernel and no loop in Python. A single contiguous tensor is not copied."""
    return torch._utils._flatten_dense_tensors(tensors)  # type: ignore[no-any-return]


def shape_watcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that tensors still have today's type, dtype, device, shape and strides.

    Dynamo's guard does this in C++, ten times faster than Python reads the attributes.
    """
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """Give the dense tensors that hold this one's values. Writing to them bumps no version."""
    tensor = tensor.data
    if hasattr(tensor, "__tensor_flatten__"):
        names, _ = tensor.__tensor_flatten__()
        return [part for name in names for part in plain_parts(getattr(tensor, name))]
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.is_sparse:
        return list(sparse_parts(tensor))
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values. The public accessors refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def uncompiled(module: nn.Module) -> nn.Module:
    """Give the module inside what `torch.compile` returned."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    while frames is not None and isinstance(module, frames.OptimizedModule):
        module = module._orig_mod
    return module


def without_compile_prefix(name: str) -> str:
    return name.replace("_orig_mod.", "")


def in_functional_call() -> bool:
    """Say whether `torch.func.functional_call` has lent a module other tensors for now."""
    return any(
        frame.f_code.co_name == "_functional_call" and frame.f_globals.get("__name__") == "torch.nn.utils.stateless"
        for frame in outward(sys._getframe())
    )
