"""`DataParallel`, which splits a batch among several devices of one process."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from instep._torch.distributed import accelerator_count
from instep._torch.pytree import tree_flatten, tree_unflatten
from instep._torch.stock_ddp import shallow_replica
from instep._utils.errors import ArgumentError, ArgumentTypeError

Device = int | str | torch.device


def _canonical_device(name: Device) -> torch.device:
    return torch.empty(0, device=name).device  # gives an accelerator its index, and takes that of "cpu:0" away


class DataParallel(nn.Module):
    """Like `torch.nn.DataParallel`, but the module's own methods are split across the devices, as `forward` is.

    It runs in one process, and calls no collective. Only the first device's chunk of the batch updates buffers. A call
    with no tensor to split runs once, on the module itself.

    Args:
        module: The model, which must be on the first of the devices.
        device_ids: Any list of devices, even `["cpu", "cpu"]`. By default it is all accelerators, or else the CPU.
        output_device: Where the results are joined. By default it is the first device.
        dim: The dimension along which the inputs are split.

    Examples:
        ```python
        import instep
        import torch

        class Net(torch.nn.Module):
            def chunk_size(self, x):
                return torch.tensor(len(x))

        model = instep.DataParallel(Net(), ["cpu", "cpu"])
        instep.init().print(model.chunk_size(torch.ones(6)).tolist())  # prints: [3, 3]
        ```
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module) or any(isinstance(m, torch.jit.ScriptModule) for m in module.modules()):
            raise ArgumentTypeError(f"DataParallel cannot copy a {type(module).__name__}.\nPass a plain nn.Module.")
        chosen = (range(accelerator_count()) or ["cpu"]) if device_ids is None else device_ids
        if not chosen:
            raise ArgumentError("device_ids is empty.\nName at least one device, or pass None for all accelerators.")
        self.device_ids = [_canonical_device(name) for name in chosen]
        self.output_device = self.device_ids[0] if output_device is None else _canonical_device(output_device)
        self.dim = dim
        self.module = module.to(self.device_ids[0]) if len(self.device_ids) == 1 else module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._split("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Look up attributes on the wrapped module too, and have its methods split their arguments."""
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        if name.startswith("__") or name == "module":
            raise AttributeError(name)
        found = getattr(self.module, name)
        is_own_method = inspect.ismethod(found) and found.__self__ is self.module
        return functools.partial(self._split, name) if is_own_method else found

    def _split(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method on each device, in a thread and with a chunk of every tensor, and join the results."""
        leaves, tree_spec = tree_flatten((args, kwargs))
        chunks = {
            i: x.chunk(len(self.device_ids), self.dim) for i, x in enumerate(leaves) if torch.is_tensor(x) and x.dim()
        }
        if not chunks:
            return getattr(self.module, method)(*args, **kwargs)
        chunk_counts = set(map(len, chunks.values()))
        if len(chunk_counts) > 1:
            sizes = [leaves[index].size(self.dim) for index in chunks]
            raise ArgumentError(
                f"tensors of sizes {sizes} in dim {self.dim} do not split alike.\nGive all one batch size."
            )
        for tensor in itertools.chain(self.module.parameters(), self.module.buffers()):
            if tensor.device != self.device_ids[0]:
                raise ArgumentError(
                    f"the module is on {tensor.device}.\nMove it to device_ids[0], {self.device_ids[0]}."
                )
        tasks = []
        for number, device in enumerate(self.device_ids[: chunk_counts.pop()]):
            own = [chunks[index][number] if index in chunks else leaf for index, leaf in enumerate(leaves)]
            own_args, own_kwargs = tree_unflatten([x.to(device) if torch.is_tensor(x) else x for x in own], tree_spec)
            module = shallow_replica(self.module, _mover(device), {}) if number else self.module
            call = functools.partial(getattr(module, method), *own_args, **own_kwargs)
            tasks.append(_with_thread_state(call, device))
        with ThreadPoolExecutor(len(tasks)) as threads:
            futures = [threads.submit(task) for task in tasks]
            outputs, output_specs = zip(*[tree_flatten(future.result()) for future in futures], strict=True)
        return tree_unflatten(list(map(self._gather, zip(*outputs, strict=True))), output_specs[0])

    def _gather(self, results: Sequence[Any]) -> Any:
        """Join the devices' values for one leaf of the output. Values that are no tensors must be equal."""
        if isinstance(results[0], Tensor):
            moved = [result.to(self.output_device) for result in results]
            return torch.cat(moved, self.dim) if results[0].dim() else torch.stack(moved)
        if any(result != results[0] for result in results):
            kind = type(results[0]).__name__
            raise ArgumentTypeError(f"cannot join the devices' results of type {kind}.\nReturn tensors instead.")
        return results[0]


DataParallel.__module__ = "instep"


def _mover(device: torch.device) -> Callable[[Tensor, bool], Tensor]:
    """Return a differentiable function that moves a tensor to the device. It caches, so tied tensors stay tied."""
    return functools.cache(lambda tensor, is_buffer: tensor.to(device, copy=is_buffer))


def _with_thread_state(task: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Wrap a task so that another thread runs it with this thread's grad mode, autocast and current stream."""
    inference, grad, kind = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), device.type
    autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    stream = None if kind == "cpu" else torch.accelerator.current_stream(device)

    def run() -> Any:
        if stream is not None:
            torch.accelerator.set_stream(stream)  # and with it the device
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), torch.autocast(kind, *autocast):
            return task()

    return run
