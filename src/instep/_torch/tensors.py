"""Reads what torch keeps private about tensors and modules, mostly for whole lists without a loop in Python."""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, gt
from typing import Any

import torch
from torch import Tensor, nn

from instep._torch.cuda_graphs import compiler_captures_graphs
from instep._utils.user_code import frames_outward

# Returns a module's own dicts of parameters, buffers and children. The public iterators are ten times slower, and hide
# tied tensors and entries that are None.
module_dicts: Callable[[nn.Module], tuple[Any, Any, Any]] = attrgetter("_parameters", "_buffers", "_modules")

# Copies each source into its target, with few kernels.
foreach_copy: Callable[[Any, Any], object] = torch._foreach_copy_

_gradient, _version, _attributes = attrgetter("grad"), attrgetter("_version"), attrgetter("__dict__")
_cdata, _device = attrgetter("_cdata"), attrgetter("device")
# One kernel for a whole list of tensors.
foreach_add_, foreach_mul_, foreach_div_ = torch._foreach_add_, torch._foreach_mul_, torch._foreach_div_


def get_gradients(parameters: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Return each parameter's `.grad`, and None for a None."""
    try:
        return list(map(_gradient, parameters))  # this is a third quicker than the line below
    except AttributeError:
        return [None if parameter is None else parameter.grad for parameter in parameters]


def set_gradients(parameters: Iterable[Tensor], values: Iterable[Tensor | None]) -> None:
    """Assign each parameter's `.grad`, without a loop in Python."""
    collections.deque(map(setattr, parameters, itertools.repeat("grad"), values), maxlen=0)


def versions(tensors: Sequence[Tensor | None]) -> list[object]:
    """Return each tensor's version counter, which shows an in-place write to it or to a view without reading values.

    An inference tensor has no counter. It gets an object that equals no other, and so always seems written.
    """
    try:
        return list(map(_version, tensors))
    except (AttributeError, RuntimeError):
        return [None if each is None else object() if each.is_inference() else each._version for each in tensors]


def version_of(tensor: Tensor) -> int:
    """Return a tensor's version counter, or 0 for an inference tensor, which has none."""
    return 0 if tensor.is_inference() else tensor._version


def identity_tokens(tensors: Sequence[Tensor | None]) -> list[object]:
    """Return, for each tensor, an object that identifies it for good under `is`, and that does not keep it alive.

    That is its `__dict__`. An `id` is reused once its tensor is freed, and a weak reference would break `swap_tensors`.
    """
    try:
        return list(map(_attributes, tensors))
    except AttributeError:
        return [None if tensor is None else vars(tensor) for tensor in tensors]


def non_persistent_buffer_names(module: nn.Module) -> set[str]:
    """Name the module's own buffers that `state_dict` leaves out. No public call lists them."""
    return getattr(module, "_non_persistent_buffers_set", set())


def is_held_by_graph_or_view(tensor: Tensor) -> bool:
    """Return whether an autograd graph or a view refers to the tensor, besides its own Python object."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


def has_exclusive_memory(gradient: Tensor) -> bool:
    """Return whether a gradient fills an ordinary storage that no view, array, graph or other process can see."""
    if gradient.requires_grad or gradient._use_count() > 2:  # type: ignore[attr-defined]  # its parameter, and Python
        return False
    storage = gradient.untyped_storage()
    if torch._C._storage_Use_Count(storage._cdata) > 2:  # the tensor, and the line above
        return False
    is_special = gradient.is_cpu and (storage.is_shared() or gradient.is_pinned())  # a device's always counts as shared
    return storage.resizable() and not is_special and storage.nbytes() == gradient.nbytes


def may_share_memory(gradients: Sequence[Tensor]) -> list[bool]:
    """Return, for each gradient, whether its memory may belong to another tensor or to a CUDA graph as well."""
    if compiler_captures_graphs(map(_device, gradients)):
        return [True] * len(gradients)  # the CUDA graphs of `torch.compile` keep no reference that could be counted
    try:
        storages = list(map(Tensor.untyped_storage, gradients))
    except NotImplementedError:  # a sparse gradient has no storage
        return [each.layout == torch.strided and may_share_memory([each])[0] for each in gradients]
    counts = map(torch._C._storage_Use_Count, map(_cdata, storages))
    return list(map(gt, counts, itertools.repeat(2)))  # the tensor, and the list above


def flatten_dense(tensors: Sequence[Tensor | None]) -> Tensor:
    """Concatenate the flattened tensors with one kernel. A single contiguous tensor is not copied."""
    return torch._utils._flatten_dense_tensors(tensors)  # type: ignore[no-any-return]


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a function that tests its arguments for these tensors' types, dtypes, devices, shapes and strides.

    Dynamo's guard does this in C++, ten times faster than Python reads the attributes.
    """
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def dense_components(tensor: Tensor) -> list[Tensor]:
    """Return the dense tensors that hold the data of any tensor, such as a sparse one. Writes bump no version."""
    tensor = tensor.data
    if hasattr(tensor, "__tensor_flatten__"):
        names, _ = tensor.__tensor_flatten__()
        return [inner for name in names for inner in dense_components(getattr(tensor, name))]
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]  # the public accessors refuse a tensor that is not coalesced
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def unwrap_compiled(module: nn.Module) -> nn.Module:
    """Return the module inside a wrapper of `torch.compile`, or else the module itself."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    while eval_frame is not None and isinstance(module, eval_frame.OptimizedModule):
        module = module._orig_mod
    return module


def without_compile_prefix(name: str) -> str:
    return name.replace("_orig_mod.", "")


def in_functional_call() -> bool:
    """Return whether this runs inside `torch.func.functional_call`, which swaps a module's tensors for a while."""
    return any(
        frame.f_code.co_name == "_functional_call" and frame.f_globals.get("__name__") == "torch.nn.utils.stateless"
        for frame in frames_outward(sys._getframe())
    )
