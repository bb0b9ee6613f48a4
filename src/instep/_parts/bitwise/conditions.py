"""Checks the settings under which a part gives the same bits on whichever rank it runs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NoReturn

import torch

from instep._engine.hooks.backward import OTHER_BACKWARD_UNDER_BITWISE
from instep._engine.managed_model import ManagedModel
from instep._torch.rng import started_accelerator
from instep._utils.errors import RefusalError, pluralise


def refuse(reason: str, fix: str) -> NoReturn:
    raise RefusalError(f"bitwise=True cannot give the same bits on any number of ranks, since {reason}.\n{fix}")


def check_threads() -> None:
    """Refuse a number of CPU threads that may depend on the number of ranks.

    Torchrun gives each of several ranks one thread, unless OMP_NUM_THREADS is set. A lone process takes all cores.
    """
    threads = torch.get_num_threads()
    if threads != 1 and os.environ.get("OMP_NUM_THREADS", "").strip() != str(threads):
        refuse(
            f"torch has {threads} CPU threads here, and their number changes a sum's bits",
            "Call torch.set_num_threads(1) first. Or set OMP_NUM_THREADS, to one number for every run.",
        )


def check_models(models: Sequence[ManagedModel], others: Sequence[ManagedModel]) -> None:
    """Refuse models whose gradients would depend on the ranks. `others` are those of other process groups."""
    check_threads()
    for model in others:
        if not model.replica.released:
            refuse(f"{model.replica.title} is on another process group", "Use one for the batches and all models.")
    for model in models:
        replica = model.replica
        if replica.options.reduce_dtype:
            refuse(f"reduce_dtype rounds each rank's sum for {replica.title}", "Leave out one of the two.")
        if model.comm_hook is not None:
            refuse(f"a communication hook adds up the gradients of {replica.title}", "Leave out one of the two.")
        if replica.gradient_state.pending & replica.read_gradients().present:
            raise RefusalError(OTHER_BACKWARD_UNDER_BITWISE)
        if replica.scan.ignored and (root := replica.scan.root()) is not None:
            for name, parameter in root.named_parameters():
                if parameter.requires_grad and id(parameter) in replica.scan.ignored:
                    refuse(f"{name} is ignored, and so trains on one rank's parts", "Replicate it, or freeze it.")
        if any(device.type != "cpu" for device in replica.scan.devices.values()):
            _check_accelerator()


def _check_accelerator() -> None:
    if not torch.are_deterministic_algorithms_enabled() or torch.is_deterministic_algorithms_warn_only_enabled():
        refuse("kernels may add in any order", "Call torch.use_deterministic_algorithms(True) first.")
    if torch.backends.cudnn.benchmark:
        refuse("each rank would choose its kernels by timing them", "Set torch.backends.cudnn.benchmark = False.")


def describe_platform() -> str:
    """Describe the threads, the hardware and the version of torch, which must be the same on all ranks."""
    facts = [pluralise(torch.get_num_threads(), "thread"), torch.backends.cpu.get_cpu_capability()]
    if (name_of := getattr(started_accelerator(), "get_device_name", None)) is not None:
        facts.append(name_of())
    return ", ".join([*facts, f"torch {torch.__version__}"])
