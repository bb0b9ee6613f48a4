"""Works out, at each backward, how each parameter got into the graph and whether DDP will average it.

Autograd numbers its nodes. A node that dates from a wrapper's forward came through that wrapper.
For any other, the last read of the parameter from its module tells which line made it.
"""

from __future__ import annotations

import math
import sys
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from instep._checker.journal import REDUCTION, Line, file_and_line
from instep._checker.probe import summaries
from instep._checker.probe.model import buffers, wrappers
from instep._checker.probe.model.wrappers import WrapperRecord
from instep._checker.probe.recorder import here, recorder, users_stack
from instep._checker.probe.script import branches, early_stopping
from instep._checker.probe.training import collectives, local_gradients
from instep._torch import introspection
from instep._torch.autograd import Roots, in_backward, intercept_backward, next_sequence_nr
from instep._utils.monkey_patching import monkey_patch
from instep._utils.user_code import frames_outward


@dataclass
class GradientOrigin:
    """What is known of the last backward pass that wrote a gradient."""

    cause: str  # what is to blame, should the ranks' gradients differ
    line: Line | None = None  # where that is not the step
    detail: str = ""
    calls_before: int = 0  # the script's collectives up to then


class BackwardCounts:
    """Counts of what this rank has run, and its last loss."""

    evaluations = 0  # reads of a parameter with no graph being built
    reductions: Counter[bool] = Counter()  # noqa: RUF012 - by `WrapperRecord.is_ddp`
    loss = math.nan
    backwards = 0


origins: dict[int, GradientOrigin] = {}
on_backward: list[Callable[[], None]] = []
_reads: dict[int, deque[tuple[int, Line]]] = {}
_hidden_uses: list[tuple[Tensor, int]] = []


def _runs_a_method_of(frame: FrameType, wrapper: WrapperRecord) -> bool:
    """Say whether the frame runs a method of the wrapped model, or of one of its submodules."""
    code = frame.f_code
    owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    return isinstance(owner, nn.Module) and owner in wrapper.submodules and hasattr(type(owner), code.co_name)


def _record_parameter_read(parameter: Tensor, frame: FrameType | None) -> None:
    """Remember the line that reads a wrapped parameter outside the wrapper's forward pass."""
    BackwardCounts.evaluations += not torch.is_grad_enabled()
    if WrapperRecord.running or in_backward():
        return
    for wrapper in wrappers.newest_first():
        if id(parameter) in wrapper.ids_at_start:
            for inner in frames_outward(frame):
                if _runs_a_method_of(inner, wrapper):
                    frame = inner.f_back
            _reads.setdefault(id(parameter), deque(maxlen=32)).append((next_sequence_nr(), here(frame)))
            return


def _first_read(parameter: Tensor, times: list[int]) -> tuple[int, Line] | None:
    """Find the read from which the earliest of these nodes came."""
    reads = _reads.get(id(parameter), ())
    return next((read for read in reversed(reads) if read[0] <= min(times)), None) if times else None


def _around_backward(run: Callable[[], Any], roots: Roots, inputs: Roots, retains_graph: bool) -> Any:
    uses: list[tuple[Tensor, int]] = []
    with recorder.probing():
        wanted = set(map(id, inputs))
        uses = [use for use in introspection.leaf_uses(roots) if not wanted or id(use[0]) in wanted]
    if (time := introspection.running_node_time()) is not None:
        # A reentrant checkpoint made its node, and then read the parameters.
        _hidden_uses.extend((leaf, time) for leaf, _ in uses)
        return local_gradients.track_backward(run, roots, [leaf for leaf, _ in uses])
    calls_before, _hidden_uses[:] = collectives.CollectiveCounts.calls, []
    with recorder.probing():
        _record_backward(uses, roots)
    result = local_gradients.track_backward(run, roots, [leaf for leaf, _ in uses])
    with recorder.probing():
        _set_origins(uses, calls_before)
        _hidden_uses.clear()
        for listener in on_backward:
            listener()
    return result


def _record_backward(uses: list[tuple[Tensor, int]], roots: Roots) -> None:
    """Record the batches that a backward trains on, and its reductions in their order, before it can hang."""
    times = [time for _, time in uses]
    finishing: dict[WrapperRecord, int] = {}
    for wrapper in wrappers.newest_first():
        if own := [time for leaf, time in uses if id(leaf) in wrapper.awaited and wrapper.tracks(leaf)]:
            finishing[wrapper] = min(own)
        for forward in wrapper.forwards:
            if not forward.trained_on and any(forward.start <= time < forward.end for time in times):
                forward.trained_on = True
                BackwardCounts.reductions[False] += not wrapper.is_ddp
                forward.write()
    entries = filter(None, (_first_read(leaf, [time]) for leaf, time in uses if id(leaf) in _reads))
    BackwardCounts.loss = sum(float(root.real.sum()) for root in roots if isinstance(root, Tensor))
    line, loss = min(entries, default=(0, here()))[1], summaries.digest_all(list(roots))
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    place = {"line": line, "stack": users_stack(), "seeded_at": recorder.seeded_at}
    recorder.write("backward", loss=loss, value=BackwardCounts.loss, random=summaries.digest_all(states), **place)
    BackwardCounts.backwards += 1
    early_stopping.training_lines.update(users_stack())
    branches.trace_the_scripts_frames()
    # Backward runs the newest nodes first.
    for wrapper in sorted(finishing, key=finishing.__getitem__, reverse=True):
        if wrapper.unfinished_at is None:
            collectives.record(wrapper.group, f"{REDUCTION} {wrapper.title}")


def _set_origins(uses: list[tuple[Tensor, int]], calls_before: int) -> None:
    """After a backward pass: set the origin of each gradient that it wrote."""
    holders, line, averaged = wrappers.holders(), here(), GradientOrigin("edited", calls_before=calls_before)
    reached: dict[WrapperRecord, dict[int, tuple[Tensor, list[int]]]] = {}
    for leaf, time in (*uses, *_hidden_uses):
        origins[key := id(leaf)] = averaged
        if key in holders:
            reached.setdefault(holders[key][0], {}).setdefault(key, (leaf, []))[1].append(time)
    hidden = {id(leaf) for leaf, _ in _hidden_uses}
    for wrapper, parameters in reached.items():
        entries: dict[int, tuple[int, Line]] = {}
        for key, (parameter, times) in parameters.items():
            if key in wrapper.awaited and not wrapper.marks_unused:
                continue
            outside = [time + (key in hidden) for time in times if wrapper.forward_at(time) is None]
            forwards = list(filter(None, map(wrapper.forward_at, times)))
            entry = _first_read(parameter, outside)
            if key in wrapper.awaited and (forwards or not outside):
                continue
            if entry or not forwards:
                entries[key] = entry or (sys.maxsize, line)
            elif any(forward.syncs for forward in forwards):
                origins[key] = GradientOrigin("second backward", None, f", at {file_and_line(line)}", calls_before)
            else:
                origins[key] = GradientOrigin("no_sync", calls_before=calls_before)
        if entries:
            first, *others = dict.fromkeys(place for _, place in sorted(entries.values()))
            detail = f" So does {', '.join(map(file_and_line, others))}." if others else ""
            origins.update(dict.fromkeys(entries, GradientOrigin("bypass", first, detail, calls_before)))
        _feed_reducer(wrapper, {key for key, (parameter, _) in parameters.items() if wrapper.tracks(parameter)}, line)


def _feed_reducer(wrapper: WrapperRecord, arrived: set[int], line: Line) -> None:
    """Do what DDP's reducer does when these parameters get their gradients."""
    if wrapper.awaited & arrived:
        wrapper.reductions[collectives.CollectiveCounts.joins] += wrapper.unfinished_at is None
        BackwardCounts.reductions[True] += wrapper.unfinished_at is None
        wrapper.awaited = set() if wrapper.marks_unused else wrapper.awaited - arrived
        wrapper.unfinished_at = line if wrapper.awaited else None


def install() -> None:
    intercept_backward(_around_backward, local_gradients.track_grad)
    original = nn.Module.__getattr__

    @monkey_patch(torch, "manual_seed")
    def seed(original: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.seeded_at = here()
        return original(*args, **kwargs)

    # Parameters are not in a module's `__dict__`, so every read of one comes through here.
    def read_attribute(module: nn.Module, name: str) -> Any:
        value = original(module, name)
        if torch.compiler.is_compiling():
            return value
        if isinstance(value, nn.Parameter):
            _record_parameter_read(value, sys._getframe(1))
        elif isinstance(value, Tensor):
            buffers.record_read(module, name, sys._getframe(1))
        elif name == "module":
            wrappers.record_unwrapping(module)
        return value

    nn.Module.__getattr__ = read_attribute  # type: ignore[method-assign]
