"""Keeps `Batches` and Lightning at the same epoch, also after a resume.

Lightning restores a loader's state only in mid-epoch. It also expects each validation to start at the first batch,
though its sanity check has broken the loop off. The names here are private to Lightning. Patching never raises if one
is missing, since a script may only have imported it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from instep._engine.runtime import runtime
from instep._utils.boot.sitecustomize import after_import
from instep._utils.errors import RefusalError
from instep._utils.monkey_patching import monkey_patch


def follow_lightnings_epochs(batches_class: type[Any]) -> None:
    """Patch Lightning now, or when it is imported."""

    def install() -> None:
        for package in ("lightning.pytorch", "pytorch_lightning"):
            after_import(f"{package}.loops.fit_loop", functools.partial(_patch_training, batches_class))
            after_import(f"{package}.loops.evaluation_loop", functools.partial(_patch_validation, batches_class))

    runtime.hook_once("lightning", install)


def _patch_validation(batches_class: type[Any], module: Any) -> None:
    if not hasattr(module, "_set_sampler_epoch"):
        return

    @monkey_patch(module, "_set_sampler_epoch")
    def _(original: Callable[..., None], loader: Any, epoch: int) -> None:
        original(loader, epoch)
        if isinstance(loader, batches_class):
            loader.epoch = epoch


def _patch_training(batches_class: type[Any], module: Any) -> None:
    if not hasattr(getattr(module, "_FitLoop", None), "on_advance_start"):
        return

    @monkey_patch(module._FitLoop, "on_advance_start")
    def _(original: Callable[..., None], loop: Any) -> None:
        loop.setup_data()  # which may ask the script for new loaders
        loaders = [each for each in loop._combined_loader.flattened if isinstance(each, batches_class)]
        epochs = loop.epoch_progress.current
        if loaders and _has_just_resumed(loop) and epochs.started == epochs.processed:
            _finish_the_saved_epoch(loop)
        for loader in loaders:
            if loader.epoch != epochs.processed:
                loader.epoch = epochs.processed
                if epochs.processed == 0:  # Lightning has read ahead already, from the former position
                    iter(loop._data_fetcher)
        original(loop)


def _has_just_resumed(loop: Any) -> bool:
    if loop.trainer.ckpt_path is not None and not hasattr(loop, "_loaded_from_state_dict"):
        raise RefusalError(
            "this release of Lightning may skip or repeat batches when it resumes a run on instep.Batches.\n"
            "Install Lightning 2.5 or 2.6, and resume from the same checkpoint."
        )
    return loop.trainer.ckpt_path is not None and bool(loop._loaded_from_state_dict)


def _finish_the_saved_epoch(loop: Any) -> None:
    """After a resume at an epoch's end, make Lightning start the next epoch as it would have without the stop.

    Left alone, it treats that epoch as the rest of the saved one. It may skip it, cut it short, or fail to count it.
    With a wrong count, it takes each later checkpoint for one at an epoch's end, and does not restore the loader.
    """
    batch_loop = loop.epoch_loop
    if batch_loop.restarted_on_train_batch_end:  # these two are counted after the checkpoint is written
        batch_loop.batch_progress.increment_completed()
        batch_loop._batches_that_stepped += 1
    for epochs in (loop.epoch_progress.current, loop.epoch_progress.total):
        epochs.completed = epochs.processed
    for each in (loop, batch_loop, batch_loop.val_loop):
        each.on_iteration_done()  # which clears its flags of a restart
