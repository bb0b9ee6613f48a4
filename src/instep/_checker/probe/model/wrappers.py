"""Tracks each stock DDP or DataParallel wrapper: the parameters that it was built on, and what its reducer awaits."""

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

from instep._checker.journal import BUFFERS, InputExcerpt, Line
from instep._checker.probe import summaries
from instep._checker.probe.model import order
from instep._checker.probe.recorder import here, recorder
from instep._checker.probe.script import branches
from instep._checker.probe.training import collectives
from instep._torch import introspection
from instep._torch.autograd import disable_compile, next_sequence_nr
from instep._torch.stock_ddp import StockDDP
from instep._torch.tensors import identity_tokens, module_dicts, without_compile_prefix
from instep._utils.errors import pluralise
from instep._utils.monkey_patching import monkey_patch

_UNFINISHED = "Expected to have finished reduction"
_known: weakref.WeakKeyDictionary[nn.Module, WrapperRecord] = weakref.WeakKeyDictionary()
_made: Counter[tuple[int, ...]] = Counter()
# By a parameter's id: its identity, and how it lost its wrapper, should it have none now.
_unwrappings: dict[int, tuple[object, Unwrapping]] = {}
# Gets a wrapper whose forward has just found the last reduction unfinished.
on_unfinished: list[Callable[[WrapperRecord], None]] = []


@dataclass
class ForwardCall:
    """One call of a wrapper. Its autograd nodes have the sequence numbers in `range(start, end)`."""

    start: int
    end: int
    syncs: bool
    line: Line
    inputs: int | None
    excerpts: list[InputExcerpt]
    outputs: int | None = None
    trained_on: bool = False

    def write(self) -> None:
        recorder.write("forward", inputs=self.inputs, outputs=self.outputs, excerpts=self.excerpts, line=self.line)


@dataclass
class Unwrapping:
    """Where the script last took the module out of its wrapper."""

    line: Line
    where: str


class WrapperRecord:
    """All that the probe knows of one stock wrapper, which the garbage collector may take at any moment."""

    running = 0  # forward passes, of all wrappers

    def __init__(self, stock: Any) -> None:
        self.module: nn.Module = stock.module
        self.is_ddp = isinstance(stock, StockDDP)
        self.group: Any = stock.process_group if self.is_ddp else None
        self.peers = tuple(dist.get_process_group_ranks(self.group)) if self.is_ddp else ()
        _made[self.peers] += 1
        self.title = f"wrapper {_made[self.peers]} ({type(self.module).__name__})"
        self.named_at_start = self.named()
        self.ids_at_start = set(map(id, self.named_at_start.values()))
        self.submodules = weakref.WeakSet(self.module.modules())
        reduced = introspection.reduced_parameters(stock) if self.is_ddp else []
        self.tracked = {id(parameter): (parameter.dtype, parameter.device) for parameter in reduced}
        ignored = stock.parameters_to_ignore if self.is_ddp else ()
        self.ignored = {without_compile_prefix(name).lstrip(".") for name in ignored}
        self.broadcasts_buffers = self.is_ddp and getattr(stock, "forward_sync_buffers", stock.broadcast_buffers)
        self.marks_unused = False
        self._cast: set[int] = set()
        self.hook: Any = None
        self.hooked_at: Line | None = None
        self.unwrapped = Unwrapping(here(), " after this line")
        self.forwards: deque[ForwardCall] = deque(maxlen=256)
        self.awaited: set[int] = set()  # by the reducer; empty if it would not notice a backward
        self.unfinished_at: Line | None = None  # the backward that began a reduction and left some awaited
        self.reductions: Counter[int] = Counter()  # between one join and the next
        self.has_ordered_buckets = False

    def named(self) -> dict[str, Tensor]:
        """Return what `named_parameters` does, in half the time."""
        found: dict[int, tuple[str, Tensor]] = {}
        for prefix, module in self.module.named_modules():
            prefix = prefix and without_compile_prefix(prefix + ".")
            for name, parameter in module_dicts(module)[0].items():
                if parameter is not None:
                    found.setdefault(id(parameter), (prefix + name, parameter))
        return dict(found.values())

    def tracks(self, parameter: Tensor) -> bool:
        """Say whether the reducer's hook is still on this parameter.

        A cast gives a parameter a new node in the graph, which the reducer has not hooked. So does a cast back.
        """
        is_alike = self.tracked.get(id(parameter)) == (parameter.dtype, parameter.device)
        return is_alike and id(parameter) not in self._cast

    def mark_cast(self, parameter: Tensor) -> None:
        self._cast.add(id(parameter))

    def forward_at(self, time: int) -> ForwardCall | None:
        """Return the call that made the autograd node with this sequence number."""
        return next((forward for forward in reversed(self.forwards) if forward.start <= time < forward.end), None)


def newest_first() -> Iterator[WrapperRecord]:
    return reversed(list(_known.values()))


def has_had_any() -> bool:
    return bool(_made)


def unwrapping_of(parameter: Tensor) -> Unwrapping | None:
    identity, unwrapping = _unwrappings.get(id(parameter), (None, None))
    return unwrapping if identity is identity_tokens([parameter])[0] else None


def record_unwrapping(stock: nn.Module) -> None:
    if not WrapperRecord.running and (wrapper := _known.get(stock)):
        wrapper.unwrapped.line, wrapper.unwrapped.where = here(), " here"


Holders = dict[int, tuple[WrapperRecord, str, Tensor]]


def holders() -> Holders:
    """Return, by each parameter's id, its wrapper and its name there. The newest wrapper that tracks it wins."""
    found: Holders = {}
    for wrapper in newest_first():
        for name, parameter in wrapper.named().items():
            earlier = found.get(id(parameter))
            if earlier is None or (wrapper.tracks(parameter) and not earlier[0].tracks(parameter)):
                found[id(parameter)] = wrapper, name, parameter
    return found


def _track(stock: nn.Module) -> None:
    with recorder.probing():
        wrapper = _known[stock] = WrapperRecord(stock)
        if wrapper.is_ddp:
            _let_the_group_outlive_the_reducer(stock)
            parameters = list(wrapper.named_at_start.values())
            for parameter, identity in zip(parameters, identity_tokens(parameters), strict=True):
                _unwrappings[id(parameter)] = identity, wrapper.unwrapped
            recorder.write("wrapped")


def _let_the_group_outlive_the_reducer(stock: Any) -> None:
    """Have Python free the process group, which lets go of the GIL while it waits for Gloo's threads.

    The reducer keeps the GIL for that. A thread needs it to free a collective's Python objects, such as the mode that
    maps CUDA to the CPU, so the two would wait for each other. The logger holds the reducer.
    """
    for owner in filter(None, (vars(stock).get(name) for name in ("reducer", "logger"))):
        weakref.finalize(owner, lambda _group: None, stock.process_group).atexit = False


def _orders_buckets_now(wrapper: WrapperRecord, stock: Any) -> bool:
    """Say whether this forward pass broadcasts the bucket order.

    DDP does that once, in C++, in the forward after its first reduction. A rank that joined early may not.
    """
    if (
        wrapper.has_ordered_buckets
        or not wrapper.reductions[0]
        or wrapper.unfinished_at
        or collectives.CollectiveCounts.joins
    ):
        return False
    return bool(stock.static_graph or not stock.find_unused_parameters)


def forward_on(arguments: object, syncs: bool) -> ForwardCall:
    inputs, excerpts = summaries.digest_all(arguments), summaries.excerpts(arguments)
    return ForwardCall(next_sequence_nr(), sys.maxsize, syncs, here(), inputs, excerpts)


@disable_compile
def _enter(stock: Any, arguments: object) -> ForwardCall | None:
    """Record the start of a wrapper's forward pass, and the collectives that DDP will launch in it."""
    wrapper, builds_graph, forward = _known.get(stock), torch.is_grad_enabled(), None
    WrapperRecord.running += 1
    with recorder.probing():
        branches.trace_the_scripts_frames()
        if wrapper is not None and builds_graph and _orders_buckets_now(wrapper, stock):
            wrapper.has_ordered_buckets = True
            collectives.record(stock.process_group, f"the broadcast of the bucket order of {wrapper.title}")
        if wrapper is not None and wrapper.is_ddp and stock.will_sync_module_buffers():
            collectives.record(stock.process_group, f"{BUFFERS} {wrapper.title}")
        if wrapper is not None and builds_graph:
            syncs = wrapper.is_ddp and stock.require_backward_grad_sync
            wrapper.marks_unused = wrapper.is_ddp and (stock.find_unused_parameters or stock.static_graph)
            forward = forward_on(arguments, syncs)
            wrapper.forwards.append(forward)
    return forward


@disable_compile
def _leave(stock: Any, forward: ForwardCall | None, output: object, error: BaseException | None) -> None:
    WrapperRecord.running -= 1
    if forward is None:
        return
    wrapper, forward.end = _known[stock], next_sequence_nr()
    with recorder.probing():
        forward.outputs = summaries.digest_all(output)
        if error is None and forward.syncs:
            wrapper.awaited, wrapper.unfinished_at = set(wrapper.tracked), None
        if _UNFINISHED in str(error):
            for listener in on_unfinished:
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

    kind.forward = disable_compile(forward, recursive=False)

    @monkey_patch(kind, "__init__")
    def build(original: Any, wrapper: nn.Module, *args: Any, **kwargs: Any) -> None:
        with recorder.probing():
            _record_construction(kind, *args, **kwargs)
        original(wrapper, *args, **kwargs)
        _track(wrapper)

    @monkey_patch(kind, "__setstate__")
    def restore(original: Any, wrapper: nn.Module, state: object) -> None:
        original(wrapper, state)
        _track(wrapper)


def _record_construction(kind: type, module: object = None, *args: Any, **kwargs: Any) -> None:
    """Record the order of the parameters, and the collective with which DDP's constructor verifies them."""
    if kind is StockDDP and isinstance(module, nn.Module) and dist.is_initialized() and not kwargs.get("device_mesh"):
        group = next((one for one in (*args, *kwargs.values()) if isinstance(one, dist.ProcessGroup)), dist.group.WORLD)
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        count = sum(p.requires_grad and name not in ignored for name, p in module.named_parameters())
        if group is not None:
            order.write(module, dist.get_process_group_ranks(group))
        if group is not None and kwargs.get("init_sync", True):
            collectives.record(group, f"DistributedDataParallel() of {pluralise(count, 'parameter')}")


def install() -> None:
    _watch(StockDDP)
    _watch(nn.DataParallel)

    @monkey_patch(StockDDP, "register_comm_hook")
    def register_hook(original: Any, stock: nn.Module, state: object, hook: Any) -> None:
        original(stock, state, hook)
        if wrapper := _known.get(stock):
            wrapper.hook, wrapper.hooked_at = hook, here()
