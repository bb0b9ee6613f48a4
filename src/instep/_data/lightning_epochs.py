"""Keeps `Batches` at Lightning's epoch, by hooking in where Lightning calls a sampler's `set_epoch`.

Lightning restores a loader's state only in mid-epoch, and expects no empty loop after a resume at an epoch's last
batch. It also expects each validation to start at the first batch, though its sanity check has broken the loop off.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from instep._engine.runtime import runtime
from instep._utils.boot.sitecustomize import after_import
from instep._utils.monkey_patching import monkey_patch


def follow_lightnings_epochs(batches_class: type[Any]) -> None:
    """Patch Lightning now, or when it is imported."""

    def install() -> None:
        for package in ("lightning.pytorch", "pytorch_lightning"):
            after_import(f"{package}.loops.fit_loop", functools.partial(_patch, batches_class, False))
            after_import(f"{package}.loops.evaluation_loop", functools.partial(_patch, batches_class, True))

    runtime.hook_once("lightning", install)


def _patch(batches_class: type[Any], always_restarts: bool, module: Any) -> None:
    if not hasattr(module, "_set_sampler_epoch"):  # a private name, and a script may only have imported Lightning
        return

    @monkey_patch(module, "_set_sampler_epoch")
    def _(original: Callable[..., None], loader: Any, epoch: int) -> None:
        original(loader, epoch)
        if isinstance(loader, batches_class) and (always_restarts or loader.epoch != epoch):
            loader.epoch = epoch
