"""Tests, before instep relies on them, the behaviours of torch that could otherwise change without any error."""

from __future__ import annotations

import inspect
import io
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data._utils import worker

from instep._torch.optim import in_nested_step, in_recursive_step, only_global_hook
from instep._torch.requirements import refuse_torch
from instep._torch.tensors import identity_tokens, in_functional_call, versions


def probe_observations() -> None:
    """Check that instep can see writes to gradients, nested optimizer steps and `functional_call`."""
    with torch.inference_mode(False):
        if not _sees_writes():
            refuse_torch("does not show when a gradient is written or replaced")
        if _nesting_of_steps() != [(False, False), (True, False), (False, False), (True, True)]:
            refuse_torch("does not show when an optimizer steps, or steps inside another")
        if _FunctionalCallProbe()() or not torch.func.functional_call(_FunctionalCallProbe(), {}, ()):
            refuse_torch("does not show when functional_call has swapped a module's tensors")


def probe_callers() -> None:
    """Check that torch calls the three patches that do not probe themselves when they are installed."""
    from torch._dynamo import convert_frame  # this takes seconds, which the first optimizer would take anyway

    if not _asks_packages_when_saving():
        refuse_torch("does not let instep see torch.save")
    if not _refers_to(worker._worker_loop, "_set_worker_signal_handlers"):
        refuse_torch("does not let instep keep a DataLoader's workers alive at SIGTERM")
    if not _refers_to(convert_frame.CatchErrorsWrapper.__call__, "_get_active_ddp_module"):
        refuse_torch("does not let instep split compiled graphs")


def probe_compiler() -> None:
    """Check that dynamo compiles through the two functions that the purity check patches."""
    from torch._dynamo import convert_frame, output_graph

    compiles_frames = _refers_to(convert_frame.ConvertFrameAssert.__call__, "_compile")
    if not (compiles_frames and _refers_to(output_graph.OutputGraph.compile_and_call_fx_graph, "call_user_compiler")):
        refuse_torch("does not let instep track a part's data through compiled graphs")


def _refers_to(function: Any, name: str) -> bool:
    return name in inspect.unwrap(function).__code__.co_names


def _asks_packages_when_saving() -> bool:
    asked: list[object] = []
    with mock.patch.object(torch.serialization, "_package_registry", list(torch.serialization._package_registry)):
        torch.serialization.register_package(-4818, asked.append, lambda *_: None)
        torch.save(torch.zeros(1, device="cpu"), io.BytesIO())
    return bool(asked)


def _sees_writes() -> bool:
    parameter = nn.Parameter(torch.zeros(1, device="cpu"))
    parameter.grad = torch.zeros_like(parameter)
    (identity,), (version,) = identity_tokens([parameter.grad]), versions([parameter.grad])
    parameter.grad[0] = 1
    if identity_tokens([parameter.grad])[0] is not identity or versions([parameter.grad]) == [version]:
        return False
    parameter.grad = None
    parameter.grad = torch.zeros_like(parameter)
    return identity_tokens([parameter.grad])[0] is not identity


def _nesting_of_steps() -> list[tuple[bool, bool]]:
    """Nest a step in another optimizer's, and then in its own. Return what a pre-hook sees at each of the four."""

    class NestingOptimizer(Optimizer):
        """Does nothing but call the step of the optimizer that it is given."""

        def step(self, inner: Any = None) -> Any:
            return inner and inner.step()

    seen: list[tuple[bool, bool]] = []
    outer, inner = (NestingOptimizer([torch.zeros(1, device="cpu")], {}) for _ in range(2))
    with only_global_hook(lambda optimizer, *_: seen.append((in_nested_step(), in_recursive_step(optimizer)))):
        outer.step(inner)
        outer.step(outer)
    return seen


class _FunctionalCallProbe(nn.Module):
    """Reports whether it is called through `functional_call`."""

    def forward(self) -> bool:
        return in_functional_call()
