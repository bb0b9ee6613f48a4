"""One process, several devices."""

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
from instep._torch.stock_ddp import flatten, replica, unflatten
from instep._utils.errors import ArgumentError, ArgumentTypeError

Device = int | str | torch.device


def _device(name: Device) -> torch.device:
    return torch.empty(0, device=name).device  # gives an accelerator its index, and takes that of "cpu:0" away


class DataParallel(nn.Module):
    """Like `torch.nn.DataParallel`, but the module's own methods are split across the devices too.

    Only the first device's share of the batch updates buffers. A call with no tensor to split runs
    once, on the module itself.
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
        chosen = range(accelerator_count()) or ["cpu"] if device_ids is None else device_ids
        if not chosen:
            raise ArgumentError("device_ids is empty.\nName at least one device, or pass None for all accelerators.")
        self.device_ids = [_device(name) for name in chosen]
        self.output_device = self.device_ids[0] if output_device is None else _device(output_device)
        self.dim = dim
        self.module = module.to(self.device_ids[0]) if len(self.device_ids) == 1 else module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._split("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        if name.startswith("__") or name == "module":
            raise AttributeError(name)
        found = getattr(self.module, name)
        is_own_method = inspect.ismethod(found) and found.__self__ is self.module
        return functools.partial(self._split, name) if is_own_method else found

    def _split(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        leaves, nest = flatten((args, kwargs))
        chunks = {
            i: x.chunk(len(self.device_ids), self.dim) for i, x in enumerate(leaves) if torch.is_tensor(x) and x.dim()
        }
        if not chunks:
            return getattr(self.module, method)(*args, **kwargs)
        if len({len(parts) for parts in chunks.values()}) > 1:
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
        for share, device in enumerate(self.device_ids[: len(next(iter(chunks.values())))]):
            own = [chunks[index][share] if index in chunks else leaf for index, leaf in enumerate(leaves)]
            own_args, own_kwargs = unflatten([x.to(device) if torch.is_tensor(x) else x for x in own], nest)
            module = replica(self.module, _mover(device), {}) if share else self.module
            tasks.append(_in_this_mode(functools.partial(getattr(module, method), *own_args, **own_kwargs), device))
        with ThreadPoolExecutor(len(tasks)) as threads:
            outputs = [flatten(future.result()) for future in [threads.submit(task) for task in tasks]]
        return unflatten(list(map(self._gather, zip(*(found for found, _ in outputs), strict=True))), outputs[0][1])

    def _gather(self, parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], Tensor):
            moved = [part.to(self.output_device) for part in parts]
            return torch.cat(moved, self.dim) if parts[0].dim() else torch.stack(moved)
        if any(part != parts[0] for part in parts):
            kind = type(parts[0]).__name__
            raise ArgumentTypeError(f"cannot join the devices' results of type {kind}.\nReturn tensors instead.")
        return parts[0]


DataParallel.__module__ = "instep"


def _mover(device: torch.device) -> Callable[[Tensor, bool], Tensor]:
    """Cached, so that tied tensors stay tied. Gradients flow back through the move."""
    return functools.cache(lambda tensor, is_buffer: tensor.to(device, copy=is_buffer))


def _in_this_mode(task: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Grad mode, autocast and the current stream belong to a thread, so the worker must be told them."""
    inference, grad, kind = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), device.type
    autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    stream = None if kind == "cpu" else torch.accelerator.current_stream(device)

    def run() -> Any:
        if stream is not None:
            torch.accelerator.set_stream(stream)  # and with it the device
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), torch.autocast(kind, *autocast):
            return task()

    return run
