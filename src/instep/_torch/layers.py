"""Torch's own layers whose forward pass changes their buffers."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.optim.swa_utils import update_bn

from instep._utils.user_code import outward

NormBase, InstanceNormBase = _NormBase, _InstanceNorm
NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_UPDATE_BN = getattr(update_bn, "__wrapped__", update_bn).__code__


def is_a(module: nn.Module, name: str) -> bool:
    """Say whether it is of one of torch's classes for quantisation, which are moving to the package torchao."""
    return any(kind.__name__ == name and kind.__module__.startswith("torch") for kind in type(module).__mro__)


def is_synced(norm: nn.Module) -> bool:
    """Say whether a norm layer takes its statistics over a process group, as torch's, instep's and Apex's can."""
    return hasattr(norm, "process_group")


def is_scripted_norm(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and module.original_name.startswith(("BatchNorm", "InstanceNorm"))


def power_iteration_buffers(module: nn.Module) -> list[str]:
    """List the vectors of a spectral norm, of either of torch's two kinds."""
    if isinstance(module, _SpectralNorm):
        return ["_u", "_v"]
    hooks = getattr(module, "_forward_pre_hooks", {}).values()
    return [f"{hook.name}_{vector}" for hook in hooks if isinstance(hook, SpectralNorm) for vector in "uv"]


def has_cached_parametrizations() -> bool:
    """Say whether an open `parametrize.cached()` holds any result."""
    return bool(parametrize._cache)


def layers_under_update_bn() -> list[Any]:
    """List the norm layers of the model for which `update_bn` is asking for data, if it is."""
    for frame in outward(sys._getframe()):
        if frame.f_code is _UPDATE_BN:
            return [layer for layer in frame.f_locals["model"].modules() if isinstance(layer, NormBase)]
    return []
