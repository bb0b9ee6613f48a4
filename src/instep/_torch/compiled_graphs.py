"""Intercepts the calls of graphs that `torch.compile` has compiled, whose kernels no dispatch mode can see."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from instep._torch.probes import probe_compiler
from instep._utils.background import in_background
from instep._utils.monkey_patching import monkey_patch

Graph = Callable[..., Any]
# Takes the dispatch mode that was on, the graph as dynamo traced it, its compiled form, and the arguments.
AroundGraph = Callable[[Any, Graph, Graph, Sequence[Any]], Any]


def intercept_compiled_graphs(mode_class: type, around_graph: AroundGraph) -> None:
    """Send a compiled graph's calls through `around_graph` whenever a dispatch mode of this class is on.

    That holds for graphs that are compiled from now on. The mode is off during `around_graph`. The compiler sees none
    of this, so nothing is recompiled.
    """
    from torch._dynamo import convert_frame
    from torch._dynamo.output_graph import OutputGraph

    probe_compiler()

    def is_on() -> bool:
        return isinstance(_get_current_dispatch_mode(), mode_class)

    # Dynamo turns modes off while it compiles, except where it splits graphs at the buckets.
    @monkey_patch(convert_frame, "_compile")
    def _(compile_frame: Any, *args: Any, **kwargs: Any) -> Any:
        with _pop_mode_temporarily() if is_on() else contextlib.nullcontext():
            return compile_frame(*args, **kwargs)

    @monkey_patch(OutputGraph, "call_user_compiler")
    def _(compile_graph: Any, output: Any, traced: Graph, *args: Any, **kwargs: Any) -> Graph:
        compiled: Graph = compile_graph(output, traced, *args, **kwargs)

        def call(*arguments: Any) -> Any:
            if not is_on():
                return compiled(*arguments)
            with _pop_mode_temporarily() as mode:
                return around_graph(mode, traced, compiled, arguments)

        return compiled if output.export else call


def run_on_fake_tensors(arguments: Sequence[Any], run: Callable[[list[Any]], Any]) -> Any:
    """Call `run` with fake tensors in place of the real ones, so that it computes nothing and changes nothing.

    It runs on a thread of its own, since a graph may change the grad mode, and the caller may have saved-tensor hooks.
    """
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    devices = {each.device for each in arguments if isinstance(each, Tensor)}
    settings = _settings_for_another_thread(devices)

    def on_thread() -> Any:
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)
        with settings:
            fakes = [mode.from_tensor(each) if isinstance(each, Tensor) else each for each in arguments]
            with mode:
                return run(fakes)

    return in_background(on_thread).result()


def _settings_for_another_thread(devices: set[torch.device]) -> contextlib.AbstractContextManager[None]:
    """Return a context that gives another thread this one's grad mode, autocast and current device."""
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    device_types = filter(torch.amp.is_autocast_available, {"cpu", *(device.type for device in devices)})
    autocast_dtypes = {
        device_type: torch.get_autocast_dtype(device_type)
        for device_type in device_types
        if torch.is_autocast_enabled(device_type)
    }
    has_accelerator = any(device.type not in ("cpu", "meta") for device in devices)
    index = torch.accelerator.current_device_index() if has_accelerator else None

    @contextlib.contextmanager
    def settings() -> Iterator[None]:
        if index is not None:
            torch.accelerator.set_device_index(index)
        with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
            torch.set_autocast_cache_enabled(False)
            for device_type, dtype in autocast_dtypes.items():
                torch.set_autocast_enabled(device_type, True)
                torch.set_autocast_dtype(device_type, dtype)
            yield

    return settings()
