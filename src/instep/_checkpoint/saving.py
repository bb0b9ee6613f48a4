"""`instep.save`: checks that the run could resume from here, gathers its state on rank 0, and writes it there."""

from __future__ import annotations

import functools
import os
from typing import Any

from torch import Tensor

from instep._checkpoint import background_save, checkpoint_file, dtensor_gradients, gradients, remote
from instep._checkpoint.checkpoint_file import FORMER_FILE_IS_WHOLE, GRADIENTS_KEY
from instep._checkpoint.gathering import reconcile_and_gather
from instep._checkpoint.job_ranks import all_ranks
from instep._checkpoint.stateful import as_stateful
from instep._data.batches import Batches
from instep._engine.runtime import runtime
from instep._torch.autograd import disable_compile
from instep._utils.errors import ArgumentTypeError, RefusalError


@disable_compile
def save(path: str | os.PathLike[str], *, wait: bool = True, **things: Any) -> None:
    """Write a checkpoint that loads on any number of ranks. Collective.

    The file has the things that you pass, the state of the global generators, and any gradients of those models that
    still wait for an optimizer step. Only rank 0 writes it, and any former file stays whole until the new one is
    complete. An error is raised on every rank. See [checkpoints](../how-to/checkpoints.md).

    Args:
        path: A local path, or [a URL](../how-to/object-storage.md) such as `"s3://bucket/run.pt"`. It must not end in
            `.safetensors`, since the file is in torch's format.
        wait: With `False`, this returns once the state has been copied, and the file is written in the background.
        **things: What to save, by name. Each is something with a `state_dict`, a generator, a parameter, or a plain
            value such as a number, a tensor or a dict of them.

    Raises:
        OSError: The file could not be written.
        DriftError: The replicated weights differ between the ranks. Nothing is written.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init(seed=0)
        model = instep.replicate(torch.nn.Linear(4, 1).to(job.device))
        instep.save("run.pt", model=model, best=0.25)
        job.print(list(torch.load("run.pt")["model"]))  # prints: ['weight', 'bias']
        ```
    """
    if not isinstance(wait, bool):
        raise ArgumentTypeError(
            f"wait is a {type(wait).__name__}.\nPass True or False, and save a value under another name."
        )
    path = checkpoint_file.check_arguments(path, things)
    wait = wait or not runtime.fault_tolerance.allows_background_save
    runtime.fault_tolerance.repeat("instep.save", functools.partial(_save, path, things, wait))


def _save(path: str, things: dict[str, Any], wait: bool) -> None:
    failure = f"could not save {path}"
    with all_ranks("save", things) as ranks:
        background_save.wait(ranks)
        with ranks.sharing_errors(failure, FORMER_FILE_IS_WHOLE):
            if ranks.is_rank0:  # with wait=False these errors would otherwise show only at the next save
                checkpoint_file.refuse_other_format(path)
                if remote.is_url(path):
                    remote.locate(path)
        stateful = {name: as_stateful(thing) for name, thing in things.items()}
        dtensor_gradients.watch_steps(things.values())
        if ranks.where(gradients.has_unreduced(stateful)):
            raise RefusalError(
                f"{failure}: FSDP2 holds gradients that it has not reduced yet, and a resumed run would lack them.\n"
                "Save after optimizer.step(), or accumulate without set_requires_gradient_sync(False) and "
                f"set_requires_all_reduce(False). {FORMER_FILE_IS_WHOLE}"
            )
        if gradients.would_be_stepped(ranks, _gradients_before_a_step(stateful)):
            raise RefusalError(
                f"{failure}: the last batch's gradients have not been stepped on, and a resumed run would go on "
                "at the next batch, without that step.\nSave after optimizer.step(), or after the loop has ended, and "
                "not in a `finally`. If you have left out the step on purpose, call zero_grad() first. "
                f"{FORMER_FILE_IS_WHOLE}"
            )
        if pending := gradients.find_pending(ranks, stateful):
            things = things | {GRADIENTS_KEY: pending}
        content = reconcile_and_gather(ranks, things, failure, heals_rounding=True)
        with ranks.sharing_errors(failure, FORMER_FILE_IS_WHOLE):
            if content is not None and wait:
                checkpoint_file.write(path, content, before_renaming=runtime.fault_tolerance.confirm_membership)
            elif content is not None:
                content = background_save.snapshot(content)
        if not wait:
            background_save.start(ranks, path, content)


def _gradients_before_a_step(things: dict[str, Any]) -> list[Tensor]:
    """Return the gradients if a `Batches` has counted a batch as done, and no optimizer has stepped since."""
    if not any(isinstance(thing, Batches) and thing._awaits_a_step() for thing in things.values()):
        return []
    if not runtime.counters.optimizer_steps and not any(hasattr(thing, "param_groups") for thing in things.values()):
        return []  # the script may update its weights by hand
    parameters = (parameter for replica in runtime.replicas() for parameter in replica.named_parameters().values())
    replicated = [each.grad for each in parameters if each.grad is not None]
    return [*replicated, *gradients.sharded_gradients(things).values()]
