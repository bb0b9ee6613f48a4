"""`patch`, which puts the drop-in in the place of torch's DistributedDataParallel."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from instep._dropin.ddp import DistributedDataParallel
from instep._nn import batch_norm
from instep._torch.stock_ddp import StockDDP
from instep._utils.errors import pluralise
from instep._utils.user_code import user_line

_ASKS_FOR_INSTEP = re.compile(r"instep(\.|\s+import\s+(\([^)]*|.*))DistributedDataParallel")


def _globals_bound_to(value: object) -> Iterator[tuple[ModuleType, str]]:
    """Yield each module outside instep that has this object as a global, with the global's name."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != "instep":
            # Not `vars`, which would make a lazy module load itself.
            names = list(object.__getattribute__(module, "__dict__").items())
            yield from ((module, key) for key, held in names if held is value)


def _asks_for_instep(module: ModuleType) -> bool:
    """Say whether the module's source names instep's class, so that it has the drop-in on purpose."""
    with contextlib.suppress(OSError, TypeError):
        return bool(_ASKS_FOR_INSTEP.search(inspect.getsource(module)))
    return False


def _rebase(subclass: type, old: type, new: type) -> None:
    """Replace one base class of a subclass."""
    subclass.__bases__ = tuple(new if base is old else base for base in subclass.__bases__)
    DistributedDataParallel._abc_caches_clear()  # type: ignore[attr-defined]  # or `isinstance` keeps its old answer


def _apply(undo: contextlib.ExitStack) -> None:
    """Patch torch, and put the way back on `undo`."""
    replaced, had_drop_in = set(_globals_bound_to(StockDDP)), set(_globals_bound_to(DistributedDataParallel))
    for module, name in replaced:
        setattr(module, name, DistributedDataParallel)
    for subclass in StockDDP.__subclasses__():
        if subclass is not DistributedDataParallel:
            _rebase(subclass, StockDDP, DistributedDataParallel)
            undo.callback(_rebase, subclass, DistributedDataParallel, StockDDP)

    @undo.callback
    def restore_names() -> None:
        # Modules that were imported meanwhile took the drop-in from torch's namespace.
        for module, name in set(_globals_bound_to(DistributedDataParallel)) - had_drop_in:
            if (module, name) in replaced or not _asks_for_instep(module):
                setattr(module, name, StockDDP)

    stock_forward = nn.SyncBatchNorm.forward

    def forward(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        return batch_norm.sync_batch_norm_forward(self, input) if input.is_cpu else stock_forward(self, input)

    nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]
    undo.callback(setattr, nn.SyncBatchNorm, "forward", stock_forward)


class Patch:
    """What `patch` returns. Patches nest: torch's class comes back when all of them have been undone."""

    _active: set[Patch] = set()  # noqa: RUF012
    _undo = contextlib.ExitStack()

    def __init__(self) -> None:
        if not self._active:
            _apply(self._undo)
        self._active.add(self)

    def undo(self) -> None:
        self._active.discard(self)
        if not self._active:
            self._undo.close()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.undo()


def patch() -> Patch:
    """Put instep's `DistributedDataParallel` in the place of torch's. Not collective.

    This also reaches modules that have already imported torch's class, and its subclasses, but not a local variable
    that holds it. Torch's `SyncBatchNorm` then works on the CPU too. `instep run` calls this in every rank.

    Returns:
        An object that takes the patch back, when you call its `undo()` or leave it as a context manager.

    Examples:
        ```python
        import instep
        import torch

        job = instep.init()
        with instep.patch():  # or call it once, and keep the patch
            job.print(torch.nn.parallel.DistributedDataParallel is instep.DistributedDataParallel)  # prints: True
        ```
    """
    return Patch()


def patch_and_confirm() -> None:
    """Patch for `instep run`, and have rank 0 print a line when the script constructs its first wrapper.

    Only that shows that the patch has reached the script.
    """
    patch()
    construct, has_confirmed = DistributedDataParallel.__init__, False

    @functools.wraps(construct)
    def construct_and_confirm(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        nonlocal has_confirmed
        construct(self, *args, **kwargs)
        if dist.get_rank() == 0 and not has_confirmed:
            has_confirmed, ranks = True, pluralise(dist.get_world_size(self.process_group), "rank")
            sys.stderr.write(f"instep: patched DistributedDataParallel, first used at {user_line()} on {ranks}.\n")

    DistributedDataParallel.__init__ = construct_and_confirm  # type: ignore[method-assign]
