"""Follows the buffers of wrapped models, and the lines that use them."""

from __future__ import annotations

import weakref
from types import FrameType

from torch import nn

from instep._checker.journal import Line
from instep._checker.probe import summaries
from instep._checker.probe.model.wrappers import WrapperRecord
from instep._checker.probe.recorder import here
from instep._tensors.kinds import is_plain_dense
from instep._torch.tensors import without_compile_prefix

# Each rank's statistics estimate the same thing, so rank 0's do for all.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_used_at: weakref.WeakKeyDictionary[nn.Module, dict[str, Line]] = weakref.WeakKeyDictionary()


def record_read(module: nn.Module, name: str, frame: FrameType) -> None:
    """Remember the first line of a forward pass that uses this buffer. A write through `.data` leaves no trace."""
    if WrapperRecord.running and name not in _STATISTICS and name not in _used_at.get(module, ()):
        _used_at.setdefault(module, {})[name] = here(frame)


def read(wrapper: WrapperRecord) -> dict[str, tuple[int, Line | None]]:
    """Return, for each buffer that DDP overwrites with rank 0's, its digest and the first line that uses it."""
    found = {}
    if wrapper.broadcasts_buffers:
        for prefix, module in wrapper.module.named_modules():
            for own_name, buffer in module.named_buffers(recurse=False):
                name = without_compile_prefix(f"{prefix}.{own_name}").lstrip(".")
                if own_name not in _STATISTICS and name not in wrapper.ignored and is_plain_dense(buffer):
                    found[name] = summaries.digest(buffer), _used_at.get(module, {}).get(own_name)
    return found
