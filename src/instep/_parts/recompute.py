"""`batch.map(recompute=True)`: keeps no part's activations, and computes them again in the backward pass.

Each part runs under `torch.utils.checkpoint`. Autograd then takes the parts one at a time, from the last to the first,
so a rank holds one part's activations, and the first part's backward pass overlaps with the sync.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from instep._engine.runtime import runtime
from instep._parts.auto_parts import is_out_of_memory
from instep._parts.context import LoopContext
from instep._parts.part import LoadPart, LocalPart
from instep._parts.purity.tensor_search import named_tensors_in
from instep._parts.rerun import ModelsAsFound, copy_of
from instep._torch import autograd, rng
from instep._utils.errors import RefusalError

_OTHER_RESULT = (
    "the function of batch.map(recompute=True) gave another result when it was run again in the backward pass, so the "
    "gradient would be wrong.\nChange nothing that it reads, such as a weight or a variable of an enclosing loop, "
    "between batch.map and backward(). Let it draw only from the global RNGs."
)


class Recomputation:
    """Serves one pass. It may rehearse: try each part's later backward pass at once, to see that it fits."""

    def __init__(self, function: Callable[..., Any], load: LoadPart, loop: LoopContext) -> None:
        self._function, self._load, self._rehearses = function, load, loop.settings.rehearses
        self._models = ModelsAsFound(loop)
        self._steps = runtime.counters.optimizer_steps
        self._mismatches: list[Tensor] = []  # read when the backward pass ends, so that the host waits only once
        accelerator = torch.accelerator.current_accelerator()
        has_autocast = accelerator is not None and torch.is_autocast_enabled(accelerator.type)
        # `checkpoint` restores the autocast of the CPU, and of the device of its arguments.
        self._device_hint = torch.empty(0, device=accelerator) if has_autocast else None
        self._autocast_dtypes = [
            torch.get_autocast_dtype(name)
            for name in ("cpu", *([accelerator.type] if accelerator else []))
            if torch.is_autocast_enabled(name)
        ]

    def function_for(self, part: LocalPart) -> Callable[..., Any]:
        """Return what the loop calls in place of the user's function. Call this before the part's data is touched."""
        inputs = copy_of(part.inputs)
        first_arguments: list[Sequence[Any]] = []
        first_outputs: list[Tensor] = []

        def run(_: object) -> Any:
            if first_arguments:  # the graph holds this function, and must not hold the data on the device
                return self._function(*first_arguments.pop())
            with self._running_again(part._replace(inputs=inputs)) as result:
                self._compare(first_outputs, _with_graphs(result))
            return None

        def checkpointed(*arguments: Any) -> Any:
            first_arguments.append(arguments)
            result = checkpoint(run, self._device_hint, use_reentrant=False, preserve_rng_state=False, early_stop=False)
            first_outputs.extend(output.detach().clone() for output in _with_graphs(result))
            return result

        if self._rehearses:
            self._rehearse(part)
        return checkpointed

    @contextlib.contextmanager
    def _running_again(self, part: LocalPart) -> Iterator[Any]:
        with rng.preserved(), self._models.restored(), self._load(copy_of(part.inputs)) as data:
            rng.seed_from("running", *part.seed_key)
            yield self._function(*data.arguments)

    def _compare(self, first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
        if not first:  # the function itself takes a gradient, and its first run has not ended yet
            return
        if [each.shape for each in first] != [each.shape for each in second]:
            raise RefusalError(_OTHER_RESULT)
        autograd.call_after_backward(self._refuse_mismatches)
        has_stepped = runtime.counters.optimizer_steps != self._steps
        with torch.no_grad():
            for before, now in zip(first, second, strict=True):
                # Some kernels add in any order. But an optimizer's step must not pass for rounding in half precision.
                dtypes = (torch.float32,) if has_stepped else (before.dtype, *self._autocast_dtypes)
                precision = max(torch.finfo(dtype).eps for dtype in dtypes)
                self._mismatches.append((now - before).norm() > precision**0.5 * before.norm())

    def _refuse_mismatches(self) -> None:
        flags, self._mismatches = self._mismatches, []
        if any(flags):
            raise RefusalError(_OTHER_RESULT)

    def _rehearse(self, part: LocalPart) -> None:
        """Run the part with its activations and a backward pass. Later on, it is too late to cut the batch again."""
        start = autograd.next_sequence_nr()
        with self._running_again(part) as result:
            # An older graph may lead to collectives.
            outputs = [each for each in _with_graphs(result) if not autograd.reaches_nodes_before(each, start)]
            if leaves := [leaf for leaf in autograd.graph_leaves(outputs) if leaf is not None]:
                try:
                    torch.autograd.grad(outputs, leaves, list(map(torch.zeros_like, outputs)), allow_unused=True)
                except RuntimeError as error:  # a reentrant checkpoint refuses this call
                    if is_out_of_memory(error):
                        raise


def _with_graphs(result: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors_in(result) if tensor.requires_grad]
