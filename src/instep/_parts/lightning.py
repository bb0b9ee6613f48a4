"""Refuses `batch.backward` under Lightning's automatic optimization, which would silently drop its gradients.

The call stack shows the set-up. A module's own `automatic_optimization` does not, since Fabric or a plain loop may
train a `LightningModule` too.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from instep._parts.backward import BackwardOptions
from instep._utils.errors import RefusalError

_AUTOMATIC_LOOPS = ("lightning.pytorch.loops.optimization.automatic", "pytorch_lightning.loops.optimization.automatic")

_AUTOMATIC_OPTIMIZATION = """batch.backward was called under Lightning's automatic optimization, which clears the
gradients after training_step and then runs a backward pass of its own.
Set self.automatic_optimization = False in __init__, and in training_step write
    optimizer = self.optimizers()
    optimizer.zero_grad()
    loss = batch.backward(function)
    optimizer.step()"""


def refuse_automatic_optimization(options: BackwardOptions) -> None:
    """Raise if Lightning has called this `batch.backward`, and would drop its gradients."""
    modules = [sys.modules[name] for name in _AUTOMATIC_LOOPS if name in sys.modules]
    for module in modules:
        step = _running_call(getattr(getattr(module, "_AutomaticOptimization", None), "run", None))
        if step and _trains_any(
            options, [each for group in step["optimizer"].param_groups for each in group["params"]]
        ):
            raise RefusalError(_AUTOMATIC_OPTIMIZATION)


def _running_call(function: Any) -> Any:
    """Return the local variables of the innermost call of a function on this thread's stack, or None."""
    code = getattr(function, "__code__", None)
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return None if frame is None else frame.f_locals


def _trains_any(options: BackwardOptions, parameters: list[Any]) -> bool:
    # `inputs=` may name other tensors alone, such as an adversarial perturbation.
    input_ids = options.input_ids
    return input_ids is None or not input_ids.isdisjoint(map(id, parameters))
