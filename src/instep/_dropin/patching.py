"""Puts the drop-in in the place of torch's class."""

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
from instep._utils.errors import counted
from instep._utils.user_code import user_line

_ASKS_FOR_INSTEP = re.compile(r"instep(\.|\s+import\s+(\([^)]*|.*))DistributedDataParallel")


def _holders(value: object) -> Iterator[tuple[ModuleType, str]]:
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != "instep":
            # Not `vars`, which would make a lazy module load itself.
            names = list(object.__getattribute__(module, "__dict__").items())
            yield from ((module, key) for key, held in names if held is value)


def _asks_for_instep(module: ModuleType) -> bool:
    with contextlib.suppress(OSError, TypeError):
        return bool(_ASKS_FOR_INSTEP.search(inspect.getsource(module)))
    return False


def _rebase(kind: type, old: type, new: type) -> None:
    kind.__bases__ = tuple(new if base is old else base for base in kind.__bases__)
    DistributedDataParallel._abc_caches_clear()  # type: ignore[attr-defined]  # or `isinstance` keeps its old answer


def _apply(undo: contextlib.ExitStack) -> None:
    replaced, own = set(_holders(StockDDP)), set(_holders(DistributedDataParallel))
    for module, name in replaced:
        setattr(module, name, DistributedDataParallel)
    for kind in StockDDP.__subclasses__():
        if kind is not DistributedDataParallel:
            _rebase(kind, StockDDP, DistributedDataParallel)
            undo.callback(_rebase, kind, DistributedDataParallel, StockDDP)

    @undo.callback
    def restore_names() -> None:
        # Modules that were imported meanwhile took the drop-in from torch's namespace.
        for module, name in set(_holders(DistributedDataParallel)) - own:
            if (module, name) in replaced or not _asks_for_instep(module):
                setattr(module, name, StockDDP)

    stock_forward = nn.SyncBatchNorm.forward

    def forward(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        return batch_norm.normalise(self, input) if input.is_cpu else stock_forward(self, input)

    nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]
    undo.callback(setattr, nn.SyncBatchNorm, "forward", stock_forward)


class Patch:
    """Torch's class comes back when every patch has been undone."""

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
    """Put instep's `DistributedDataParallel` in the place of torch's, also where that is already imported.

    Torch's `SyncBatchNorm` then works on the CPU too. The result is a context manager, and has `undo()`.
    """
    return Patch()


def patch_and_confirm() -> None:
    """Patch for `instep run`.

    Rank 0 speaks at the first wrapper, which alone shows that the script has taken the patch.
    """
    patch()
    construct, has_spoken = DistributedDataParallel.__init__, False

    @functools.wraps(construct)
    def construct_and_confirm(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        nonlocal has_spoken
        construct(self, *args, **kwargs)
        if dist.get_rank() == 0 and not has_spoken:
            has_spoken, ranks = True, counted(dist.get_world_size(self.process_group), "rank")
            sys.stderr.write(f"instep: patched DistributedDataParallel, first used at {user_line()} on {ranks}.\n")

    DistributedDataParallel.__init__ = construct_and_confirm  # type: ignore[method-assign]
