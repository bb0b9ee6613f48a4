"""Follows each stock wrapper: what it took in when it was built, and what its reducer expects now."""

from __future__ import annotations

import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from instep._base.errors import counted
from instep._check.journal import Line
from instep._check.probe import collectives, summaries
from instep._check.probe.recorder import around, here, recorder
from instep._torch import spying
from instep._torch.autograd import untraced
from instep._torch.ddp import StockDDP, keeps_replicas_equal
from instep._torch.tensors import without_compile_prefix

_UNFINISHED = "Expected to have finished reduction"
_known: weakref.WeakKeyDictionary[nn.Module, Wrapper] = weakref.WeakKeyDictionary()
_made: Counter[tuple[int, ...]] = Counter()
# Gets a wrapper whose forward has just found the last reduction unfinished.
on_unfinished: list[Callable[[Wrapper], None]] = []


@dataclass
class Forward:
    """One call through a wrapper. The autograd nodes that it made date from `start` to before `end`."""

    start: int
    end: int
    syncs: bool
    line: Line
    inputs: int | None
    outputs: int | None = None
    trained_on: bool = False


class Wrapper:
    running = 0  # forward passes, of all wrappers

    def __init__(self, wrapper: nn.Module) -> None:
        self._wrapper = weakref.ref(wrapper)
        self.is_ddp = isinstance(wrapper, StockDDP)
        self.peers: list[int] = dist.get_process_group_ranks(self.stock.process_group) if self.is_ddp else []
        _made[tuple(self.peers)] += 1
        self.title = f"wrapper {_made[tuple(self.peers)]} ({type(self.stock.module).__name__})"
        self.named_at_start = self.named()
        self.ids_at_start = set(map(id, self.named_at_start.values()))
        self.parts = weakref.WeakSet(self.stock.module.modules())
        reduced = spying.reduced_parameters(wrapper) if self.is_ddp else []
        self.tracked = {id(parameter): (parameter.dtype, parameter.device) for parameter in reduced}
        self.forwards: deque[Forward] = deque(maxlen=256)
        self.awaited: set[int] = set()  # by the reducer; empty if it would not notice a backward
        self.unfinished_at: Line | None = None  # the backward that began a reduction and left some awaited
        self.reductions: Counter[int] = Counter()  # between one join and the next
        self.has_ordered_buckets = False

    @property
    def stock(self) -> Any:
        return self._wrapper()

    @property
    def may_differ(self) -> bool:
        return self.is_ddp and not all(map(keeps_replicas_equal, spying.comm_hooks(self.stock)))

    def named(self) -> dict[str, Tensor]:
        return {without_compile_prefix(name): parameter for name, parameter in self.stock.module.named_parameters()}

    def ignores(self, name: str) -> bool:
        return self.is_ddp and name in {without_compile_prefix(n).lstrip(".") for n in self.stock.parameters_to_ignore}

    def tracks(self, parameter: Tensor) -> bool:
        """A cast gives a parameter a new node in the graph, which the reducer has not hooked."""
        return self.tracked.get(id(parameter)) == (parameter.dtype, parameter.device)

    def forward_at(self, time: int) -> Forward | None:
        return next((forward for forward in reversed(self.forwards) if forward.start <= time < forward.end), None)


def newest_first() -> Iterator[Wrapper]:
    return reversed(list(_known.values()))


def holders() -> dict[int, tuple[Wrapper, str]]:
    """The wrapper that answers for each parameter, and its name there. The newest that tracks it wins."""
    found: dict[int, tuple[Wrapper, str]] = {}
    for wrapper in newest_first():
        for name, parameter in wrapper.named().items():
            earlier = found.get(id(parameter))
            if earlier is None or (wrapper.tracks(parameter) and not earlier[0].tracks(parameter)):
                found[id(parameter)] = wrapper, name
    return found


def _follow(wrapper: nn.Module) -> None:
    with recorder.aside():
        _known[wrapper] = Wrapper(wrapper)
        recorder.write("wrapped", one_process=not _known[wrapper].is_ddp)


def _orders_buckets_now(wrapper: Wrapper) -> bool:
    """DDP does that once, in C++, in the forward after its first reduction. A rank that joined early may not."""
    if wrapper.has_ordered_buckets or not wrapper.reductions[0] or wrapper.unfinished_at or collectives.State.joins:
        return False
    return bool(wrapper.stock.static_graph or not wrapper.stock.find_unused_parameters)


@untraced
def _enter(stock: Any, arguments: object) -> Forward | None:
    wrapper, builds_graph, forward = _known.get(stock), torch.is_grad_enabled(), None
    Wrapper.running += 1
    with recorder.aside():
        if wrapper is not None and builds_graph and _orders_buckets_now(wrapper):
            wrapper.has_ordered_buckets = True
            collectives.note(stock.process_group, f"the broadcast of the bucket order of {wrapper.title}")
        if wrapper is not None and wrapper.is_ddp and stock.will_sync_module_buffers():
            collectives.note(stock.process_group, f"the broadcast of the buffers of {wrapper.title}")
        if wrapper is not None and builds_graph:
            syncs = wrapper.is_ddp and stock.require_backward_grad_sync
            forward = Forward(spying.graph_clock(), sys.maxsize, syncs, here(), summaries.digest_all(arguments))
            wrapper.forwards.append(forward)
    return forward


@untraced
def _leave(stock: Any, forward: Forward | None, output: object, error: BaseException | None) -> None:
    Wrapper.running -= 1
    if forward is None:
        return
    wrapper, forward.end = _known[stock], spying.graph_clock()
    with recorder.aside():
        forward.outputs = summaries.digest_all(output)
        if error is None and forward.syncs:
            wrapper.awaited, wrapper.unfinished_at = set(wrapper.tracked), None
        for listener in on_unfinished if _UNFINISHED in str(error) else ():
            listener(wrapper)


def _watch(kind: Any) -> None:
    original = kind.forward

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        entered = _enter(self, (args, kwargs))
        try:
            output = original(self, *args, **kwargs)
        except BaseException as error:
            _leave(self, entered, None, error)
            raise
        _leave(self, entered, output, None)
        return output

    kind.forward = untraced(forward, recursive=False)

    @around(kind, "__init__")
    def build(original: Any, wrapper: nn.Module, *args: Any, **kwargs: Any) -> None:
        with recorder.aside():
            _note_construction(kind, *args, **kwargs)
        original(wrapper, *args, **kwargs)
        _follow(wrapper)

    @around(kind, "__setstate__")
    def restore(original: Any, wrapper: nn.Module, state: object) -> None:
        original(wrapper, state)
        _follow(wrapper)


def _note_construction(kind: type, module: object = None, *args: Any, **kwargs: Any) -> None:
    if kind is StockDDP and isinstance(module, nn.Module) and dist.is_initialized() and not kwargs.get("device_mesh"):
        group = next((one for one in (*args, *kwargs.values()) if isinstance(one, dist.ProcessGroup)), dist.group.WORLD)
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        count = sum(p.requires_grad and name not in ignored for name, p in module.named_parameters())
        if group is not None and kwargs.get("init_sync", True):
            collectives.note(group, f"DistributedDataParallel() of {counted(count, 'parameter')}")


def install() -> None:
    _watch(StockDDP)
    _watch(nn.DataParallel)
