"""Makes `torch.compile` split its graphs at the borders of buckets, through the `DDPOptimizer` that serves stock DDP.

An unsplit graph returns all its gradients at its very end, so no all-reduce could overlap with it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import nn

from instep._torch.stock_ddp import StockDDP

MIN_SPLIT_BYTES = 1 << 20  # dynamo refuses to split graphs for smaller buckets


def set_active_ddp_module(wrapper: Any, *classes: Any) -> Any:
    """Have dynamo split what it compiles by this wrapper's bucket size, and return the previous wrapper.

    The attribute is set on stock DDP and on `classes`, any of which dynamo may ask.
    """
    previous = StockDDP._active_ddp_module
    for cls in (StockDDP, *classes):
        cls._active_ddp_module = wrapper
    return previous


def split_unwrapped_graphs(bucket_bytes: Callable[[list[nn.Module]], int | None]) -> None:
    """Have dynamo also split the graphs of models that have no wrapper.

    Whenever dynamo compiles a frame, `bucket_bytes` gets the modules among that frame's arguments. It returns the size
    to split by, or None to leave the graph whole.
    """

    def get_active_ddp_module(cls: Any) -> Any:
        if cls._active_ddp_module is not None:
            return cls._active_ddp_module
        compiled_frame = sys._getframe(1).f_locals.get("frame")
        arguments = getattr(compiled_frame, "f_locals", {}).values()
        size = bucket_bytes([value for value in arguments if isinstance(value, nn.Module)])
        return None if size is None else SimpleNamespace(bucket_bytes_cap=max(size, MIN_SPLIT_BYTES))

    StockDDP._get_active_ddp_module = classmethod(get_active_ddp_module)  # type: ignore[method-assign,assignment]


def fall_back_to_whole_graphs() -> None:
    """Have dynamo compile a graph whole if splitting it fails, as happens to some graphs with dynamic shapes."""
    from torch._dynamo.backends.distributed import DDPOptimizer

    split_and_compile = DDPOptimizer.compile_fn

    def compile_fn(splitter: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        try:
            return split_and_compile(splitter, graph, inputs, **options)
        except Exception as error:
            asks_for_restart = type(error).__module__ == "torch._dynamo.exc" and "Restart" in type(error).__name__
            was_whole = len(getattr(splitter, "buckets", ())) == 1
            if asks_for_restart or was_whole:
                raise
        return splitter.backend_compile_fn(graph, inputs, **options)

    DDPOptimizer.compile_fn = compile_fn  # type: ignore[method-assign,assignment]
