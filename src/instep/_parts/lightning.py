"""Refuses `batch.backward` in those set-ups of Lightning in which it would train wrongly, and silently.

The call stack shows the set-up. A module's own `automatic_optimization` does not, since Fabric or a plain loop may
train a `LightningModule` too.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from instep._engine.runtime import runtime
from instep._parts.backward import BackwardOptions
from instep._torch.stock_ddp import StockDDP
from instep._utils.errors import RefusalError

_AUTOMATIC_LOOPS = ("lightning.pytorch.loops.optimization.automatic", "pytorch_lightning.loops.optimization.automatic")

_AUTOMATIC_OPTIMIZATION = """batch.backward was called under Lightning's automatic optimization, which clears the
gradients after training_step and then runs a backward pass of its own.
Set self.automatic_optimization = False in __init__, and in training_step write
    optimizer = self.optimizers()
    optimizer.zero_grad()
    loss = batch.backward(function)
    optimizer.step()"""

_STOCK_DDP = """batch.backward was called inside torch's own DistributedDataParallel, which would not add up the ranks'
gradients, so each rank would train a model of its own.
Call instep.patch() before trainer.fit, or start the script with `instep run`."""


def check_lightning_step(options: BackwardOptions) -> None:
    """Raise if Lightning has called this `batch.backward`, and would drop its gradients or leave them local."""
    modules = [sys.modules[name] for name in _AUTOMATIC_LOOPS if name in sys.modules]
    if not modules:
        return
    for module in modules:
        step = _running_call(getattr(getattr(module, "_AutomaticOptimization", None), "run", None))
        if step and _trains_any(
            options, [each for group in step["optimizer"].param_groups for each in group["params"]]
        ):
            raise RefusalError(_AUTOMATIC_OPTIMIZATION)
    if (forward := _running_call(StockDDP.forward)) and forward["self"].process_group.size() > 1:
        parameters = list(forward["self"].parameters())
        is_replicated = any(not replica.scan.ids.isdisjoint(map(id, parameters)) for replica in runtime.replicas())
        if _trains_any(options, parameters) and not is_replicated:
            raise RefusalError(_STOCK_DDP)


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
