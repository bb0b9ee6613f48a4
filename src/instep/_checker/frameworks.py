"""Makes Accelerate, transformers and Lightning use DDP on the CPU, as they would on GPUs."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from instep._utils.monkey_patching import AfterImport, monkey_patch

PRETENDED_GPUS = "INSTEP_PRETENDED_GPUS"  # the variable is set where CUDA is mapped to the CPU
_LIGHTNING = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
}


def _edit_arguments(class_name: str, method: str, edit: Callable[[dict[str, Any]], None], module: Any) -> None:
    """Patch a method of a class in `module`, so that `edit` changes its arguments if CUDA is mapped to the CPU."""
    kind = getattr(module, class_name)
    signature = inspect.signature(getattr(kind, method))

    @monkey_patch(kind, method)
    def call(original: Any, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        if PRETENDED_GPUS in os.environ:
            bound.apply_defaults()
            edit(bound.arguments)
        original(*bound.args, **bound.kwargs)


def _count(devices: Any) -> int:
    """Return Lightning's `devices` as a number of CPU processes."""
    if devices in ("auto", "-1", -1):
        return int(os.environ[PRETENDED_GPUS])
    listed = devices.strip(",").split(",") if isinstance(devices, str) and "," in devices else devices
    return int(listed) if isinstance(listed, str | int) else len(listed)


def _lightning(arguments: dict[str, Any]) -> None:
    count = _count(arguments["devices"])
    if count > 1 and "TORCHELASTIC_RUN_ID" in os.environ:  # the ranks are there already
        count = int(os.environ["LOCAL_WORLD_SIZE"])
        arguments["num_nodes"] = int(os.environ["WORLD_SIZE"]) // count
    arguments.update(accelerator="cpu", devices=count)


def _accelerate(arguments: dict[str, Any]) -> None:
    arguments["cpu"] = True
    arguments["kwargs"].pop("backend", None)


def _transformers(arguments: dict[str, Any]) -> None:
    vars(arguments["self"]).update(use_cpu=True, tf32=None)


def install(after_import: AfterImport) -> None:
    """Adapt the frameworks before the script starts, since any of these modules may be what first imports torch."""
    edits = {name: (kind, "__init__", _lightning) for name, kind in _LIGHTNING.items()}
    edits["accelerate.state"] = "PartialState", "__init__", _accelerate
    edits["transformers.training_args"] = "TrainingArguments", "__post_init__", _transformers
    for name, edit in edits.items():
        after_import(name, functools.partial(_edit_arguments, *edit))
