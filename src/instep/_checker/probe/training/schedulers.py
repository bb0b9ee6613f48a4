"""Records each step of a learning rate scheduler, with the metric that it decides by."""

from __future__ import annotations

import sys
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from instep._checker.probe.recorder import here, recorder
from instep._utils.monkey_patching import monkey_patch
from instep._utils.user_code import frames_outward


def _is_being_built() -> bool:
    frames = (
        frame for frame in frames_outward(sys._getframe()) if frame.f_globals.get("__name__") == LRScheduler.__module__
    )
    return any(frame.f_code.co_name == "__init__" for frame in frames)


def _is_under_lightning() -> bool:
    """Say whether Lightning's Trainer makes this call. The script then has no call of its own to fix."""
    modules = (str(frame.f_globals.get("__name__")) for frame in frames_outward(sys._getframe()))
    return any(module.startswith(("lightning.pytorch.", "pytorch_lightning.")) for module in modules)


def _watch(kind: type) -> None:
    @monkey_patch(kind, "step")
    def step(original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(scheduler, *args, **kwargs)
        with recorder.probing():
            metric = float(args[0] if args else kwargs["metrics"]) if kind is ReduceLROnPlateau else None
            if not _is_being_built():
                recorder.write("schedule", line=here(), metric=metric, under_lightning=_is_under_lightning())
        return result


def install() -> None:
    kinds: list[type] = [LRScheduler, *LRScheduler.__subclasses__()]
    for kind in kinds:
        if "step" in vars(kind):
            _watch(kind)
